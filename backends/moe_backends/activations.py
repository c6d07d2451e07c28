"""The activations that kernels fuse: their formulas, their names, and each in plain torch."""

import functools
from collections.abc import Callable
from math import inf, isfinite
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_aten = torch.ops.aten

CURVES = ("relu", "relu2", "gelu", "gelu_tanh", "swish")  # Kernels number them in this order.
DEFAULT_CLAMP = (7.0, 1.702, 1.0)  # TransformerEngine's limit, alpha and offset.
BASIC = ("relu", "gelu", "silu", "swiglu", "geglu", "clamped_swiglu")  # Every backend has these.


class Formula(NamedTuple):
    """curve(a), or if `gated`,

        min(curve(min(a, input_limit)), output_limit) · (clamp(b, ±linear_limit) + offset).

    As in `torch.clamp`, a value at its limit still has a gradient, and NaN goes through.
    """

    curve: str
    gated: bool = False
    interleaved: bool = False  # a and b alternate. Otherwise a is the first half, and b the second.
    alpha: float = 1.0  # swish is a · sigmoid(alpha · a).
    input_limit: float = inf
    output_limit: float = inf
    linear_limit: float = inf
    offset: float = 0.0

    def is_sound(self) -> bool:
        """Whether every field has a meaning for this curve."""
        return (
            self.curve in CURVES
            and (self.gated or self == Formula(self.curve, alpha=self.alpha))
            and (self.curve == "swish" or self.alpha == 1)
            and isfinite(self.alpha + self.offset)
            and (self.input_limit > -inf and self.output_limit > -inf and self.linear_limit >= 0)
        )


def clamped_swiglu(limit: float, alpha: float, offset: float) -> Formula:
    """a · sigmoid(alpha · a) · (b + offset), with a at most `limit` and b within ±`limit`."""
    return Formula("swish", True, False, alpha, limit, inf, limit, offset)


_NAMED = {
    "relu": Formula("relu"),
    "gelu": Formula("gelu"),
    "silu": Formula("swish"),
    "swiglu": Formula("swish", gated=True),
    "geglu": Formula("gelu", gated=True),
    "clamped_swiglu": clamped_swiglu(*DEFAULT_CLAMP),
    "relu2": Formula("relu2"),
    "gelu_tanh": Formula("gelu_tanh"),
    "reglu": Formula("relu", gated=True),
    "geglu_tanh": Formula("gelu_tanh", gated=True),
}


def name_of(formula: Formula) -> str:
    """Its plain name, or else a spelling such as "swish(gated, interleaved, alpha=1.702)"."""
    for name, named in _NAMED.items():
        if named == formula:
            return name
    words = [
        field if isinstance(default, bool) else f"{field}={float(getattr(formula, field))}"
        for field, default in Formula._field_defaults.items()
        if getattr(formula, field) != default
    ]
    return f"{formula.curve}({', '.join(words)})"


@functools.cache
def formula_of(activation: str) -> Formula:
    """The inverse of `name_of`."""
    formula = _NAMED.get(activation) or _parsed(str(activation))
    if formula is None or not formula.is_sound():
        raise ValueError(
            f"activation is {activation!r}; it must be one of {list(_NAMED)}, "
            "or a formula such as 'swish(gated, alpha=1.702, input_limit=7)'"
        )
    return formula


@functools.cache
def halves_of(activation: str) -> int:
    """2 if the first product holds an activated and a linear half, and otherwise 1."""
    return 2 if formula_of(activation).gated else 1


def _parsed(spelling: str) -> Formula | None:
    curve, _, rest = spelling.replace(" ", "").partition("(")
    fields: dict[str, Any] = {}
    for word in filter(None, rest.removesuffix(")").split(",")):
        field, has_value, value = word.partition("=")
        if type(Formula._field_defaults.get(field)) is not (float if has_value else bool):
            return None
        try:
            fields[field] = float(value) if has_value else True
        except ValueError:
            return None
    return Formula(curve, **fields) if rest.endswith(")") else None


class Activation(NamedTuple):
    """`forward(pre [N, H or 2H]) -> [N, H]`, and `backward(grad [N, H], pre)` for `pre`."""

    gated: bool
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]


def in_torch(formula: Formula) -> Activation:
    curve = _curve(formula.curve, formula.alpha)
    if not formula.gated:
        return curve
    gate = _chained(_clamp(-inf, formula.input_limit), curve, _clamp(-inf, formula.output_limit))
    linear = _chained(_clamp(-formula.linear_limit, formula.linear_limit), _shift(formula.offset))

    def split(pre: Tensor) -> tuple[Tensor, ...]:
        return (pre[..., ::2], pre[..., 1::2]) if formula.interleaved else pre.chunk(2, -1)

    def forward(pre: Tensor) -> Tensor:
        a, b = split(pre)
        return gate.forward(a) * linear.forward(b)

    def backward(grad: Tensor, pre: Tensor) -> Tensor:
        a, b = split(pre)
        by = gate.backward(grad * linear.forward(b), a), linear.backward(grad * gate.forward(a), b)
        return torch.stack(by, -1 if formula.interleaved else -2).flatten(-2)

    return Activation(True, forward, backward)


def _curve(name: str, alpha: float) -> Activation:
    forward, backward = {
        "relu": (F.relu, lambda grad, a: _aten.threshold_backward(grad, a, 0)),
        "relu2": (lambda a: F.relu(a).square(), lambda grad, a: 2 * grad * F.relu(a)),
        "gelu": (F.gelu, _aten.gelu_backward),
        "gelu_tanh": (
            lambda a: F.gelu(a, approximate="tanh"),
            lambda grad, a: _aten.gelu_backward(grad, a, approximate="tanh"),
        ),
        "swish": (
            F.silu if alpha == 1 else lambda a: a * torch.sigmoid(alpha * a),
            _aten.silu_backward if alpha == 1 else lambda g, a: _aten.silu_backward(g, alpha * a),
        ),
    }[name]
    return Activation(False, forward, backward)  # type: ignore[arg-type]


_IDENTITY = Activation(False, lambda a: a, lambda grad, a: grad)


def _clamp(low: float, high: float) -> Activation:
    if (low, high) == (-inf, inf):
        return _IDENTITY
    return Activation(
        False, lambda a: a.clamp(low, high), lambda grad, a: grad.where((low <= a) & (a <= high), 0)
    )


def _shift(offset: float) -> Activation:
    return _IDENTITY._replace(forward=lambda a: a + offset) if offset else _IDENTITY


def _chained(first: Activation, *rest: Activation) -> Activation:
    if not rest:
        return first
    then = _chained(*rest)
    return Activation(
        False,
        lambda a: then.forward(first.forward(a)),
        lambda grad, a: first.backward(then.backward(grad, first.forward(a)), a),
    )


ACTIVATIONS = {name: in_torch(formula) for name, formula in _NAMED.items()}
