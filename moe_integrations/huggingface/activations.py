"""Finds which fused activation, if any, an experts module of transformers computes.

No name is trusted. Each call describes the module's function by its code and by the attributes
that the code reads. A stand-in, built from that description alone, is then compared with the
kernels' formulas, once. So a function that depends on anything else is not fused, and a change
to the module is noticed, by `torch.compile` too.
"""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from math import inf
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_scalar

from moe_backends._torch import hooks_of
from moe_backends.activations import CURVES, DEFAULT_CLAMP, Formula, in_torch, name_of

_LIMITS, _ALPHAS = ("limit", "swiglu_limit"), ("alpha", "swiglu_alpha")
_OTHERS = ("act_fn", "act", "approximate", "inplace", "precomputed_constant")
_ATTRIBUTES = {*_LIMITS, *_ALPHAS, *_OTHERS}  # What an activation may read from its module.
_FUNCTIONS = (FunctionType, BuiltinFunctionType)
_TOLERANCE = 1e-5  # Some models compute their gate in fp32.

# A constant as it is, or (kind, function, ((name, description), ...)).
Description = Any
_OPAQUE = "opaque", None, ()


def fused_activation(experts: Any) -> str | None:
    """The kernels' name for the experts' activation, or None and a warning."""
    description = _described(experts._apply_gate if experts.has_gate else experts.act_fn)
    reason = "its activation is none that the kernels fuse, or has parameters or hooks"
    name = _name_of(description, experts.has_gate)
    return name or warn_of_slow_path(type(experts).__name__, reason)


def _once(function: Callable[..., Any]) -> Callable[..., Any]:
    """Caches `function`, and has the compiler call it instead of tracing it."""
    cached = functools.cache(function)

    def call(*arguments: Any) -> Any:
        return cached(*arguments)

    return torch.compiler.assume_constant_result(call)


@_once
def warn_of_slow_path(name: str, reason: str) -> None:
    warnings.warn(f"{name} takes the slower, unfused path, because {reason}.", stacklevel=2)


def _described(value: Any) -> Description:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, (int, float)):
        return guard_scalar(value)  # The compiler may have made it a symbol.
    if isinstance(value, nn.Module):
        plain = _is_stock(type(value)) and not hooks_of(value)
        return _described(value.forward) if plain else _OPAQUE
    if isinstance(value, MethodType):
        owner, function = value.__self__, value.__func__
        read = [(name, _described(getattr(owner, name, None))) for name in _read_by(function)]
        return "method", function, tuple(read)
    if isinstance(value, functools.partial) and not value.args:
        given = [(name, _described(keyword)) for name, keyword in value.keywords.items()]
        return "function", value.func, tuple(given)
    return ("function", value, ()) if isinstance(value, _FUNCTIONS) else _OPAQUE


@_once
def _is_stock(code: Any) -> bool:
    """A user's code may have effects, or read a state that no description holds."""
    package = str(getattr(code, "__module__", None)).partition(".")[0]
    return package in ("torch", "transformers") and not getattr(code, "__closure__", None)


@_once
def _read_by(function: Any) -> tuple[str, ...]:
    names = function.__code__.co_names if hasattr(function, "__code__") else ()
    return tuple(name for name in names if name in _ATTRIBUTES)


class _StandIn:
    def __getattr__(self, name: str) -> Any:
        raise LookupError(name)  # An AttributeError would pass for a missing option.


def _rebuilt(description: Description) -> Any:
    if not isinstance(description, tuple):
        return description
    kind, function, parts = description
    if not _is_stock(function):
        raise LookupError(function)
    # Working in place changes no value, and autograd refuses it on the halves of a gate.
    values = {name: False if name == "inplace" else _rebuilt(part) for name, part in parts}
    if kind == "function":
        return functools.partial(function, **values)
    vars(owner := _StandIn()).update(values)
    return MethodType(function, owner)


@_once
def _name_of(description: Description, gated: bool) -> str | None:
    # A new thread is free of the caller's autocast, grad mode, default device and tracers.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_closest, description, gated).result()


def _closest(description: Description, gated: bool) -> str | None:
    constants = dict(description[2]) if isinstance(description, tuple) else {}
    limits, alphas = (
        [float(c) for name in names if isinstance(c := constants.get(name), int | float)]
        for names in (_LIMITS, _ALPHAS)
    )
    pre = _probe(limits)
    try:
        expected = _outcome(_rebuilt(description), pre)
    except Exception:  # It needs more than its description holds. The slow path has the module.
        return None

    def error(formula: Formula) -> float:
        actual = _outcome(in_torch(formula).forward, pre)
        if actual.shape != expected.shape:
            return inf
        return float(((actual - expected).abs() / (1 + actual.abs())).nan_to_num(inf).max())

    best = min(filter(Formula.is_sound, _candidates(gated, limits, alphas)), key=error)
    return name_of(best) if error(best) <= _TOLERANCE else None


def _candidates(gated: bool, limits: list[float], alphas: list[float]) -> Iterator[Formula]:
    clamps = [(inf, inf, inf), *((c, inf, c) for c in limits), *((inf, c, c) for c in limits)]
    for curve, alpha, interleaved, clamp, offset in itertools.product(
        CURVES, (1.0, *alphas, DEFAULT_CLAMP[1]), (False, True), clamps, (0.0, 1.0)
    ):
        yield Formula(curve, gated, interleaved, alpha, *clamp, offset)


def _probe(limits: list[float]) -> Tensor:
    """Random pairs of values of every size, and of values on both sides of each limit."""
    near = [limit * factor for limit in limits if limit < inf for factor in (0.9, 1.1, 2)]
    far = [1e-6, 1e-4, 1e-3, 1e-2, 1e4, 1e6]
    sizes = torch.tensor([*(1.3**n for n in range(-12, 24)), *far, *near], dtype=torch.float64)
    chosen = torch.randint(2 * len(sizes), (48, 32), generator=torch.Generator().manual_seed(0))
    return torch.cat([sizes, -sizes])[chosen]


def _outcome(function: Callable[[Tensor], Tensor], pre: Tensor) -> Tensor:
    """The values beside their gradients."""
    leaf = pre.clone().requires_grad_()
    hidden = function(leaf.clone())
    return torch.cat([hidden.detach(), *torch.autograd.grad(hidden.sum(), leaf)], 1)
