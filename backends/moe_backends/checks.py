"""The checks that stand in front of every backend's operators. A kernel may trust what passes.

Off the CPU, a check of values takes several launches. So there an operator takes the values of ids,
offsets and plans on trust, and the library checks those of a user once, where they come in.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from moe_backends._torch import assert_on_device
from moe_backends.quantized import FORMATS, Quantized, check_block
from moe_backends.records import Plan, sum_dtype
from moe_backends.signatures import SIGNATURES, Array, Number, Signature

Method = TypeVar("Method", bound=Callable[..., Any])


class BadIndex(ValueError):
    """A kernel has found an id or a plan out of range, and has written nothing."""


def checks_values_itself(method: Method) -> Method:
    """Marks an operator whose kernel raises `BadIndex`, which is quicker than a check in torch."""
    vars(method)["checks_values_itself"] = True
    return method


def checked(interface: Callable[..., Any], method: Any) -> Callable[..., Any]:
    """`method`, which implements the operator `interface`, behind that operator's checks."""
    operator, declared = interface.__name__, inspect.signature(interface)
    _, *names = declared.parameters
    defaults = {n: p.default for n, p in declared.parameters.items() if p.default is not p.empty}
    check_further, further = _FURTHER.get(operator, (None, []))
    check_values, values = _VALUES.get(operator, (None, []))
    by_kernel = hasattr(method, "checks_values_itself")
    descriptor = method if hasattr(type(method), "__get__") else staticmethod(method)

    @functools.wraps(method)
    def front(backend: Any, /, *arguments: Any, **named: Any) -> Any:
        run = descriptor.__get__(backend)
        if backend._fronts[operator] is not front:  # An override has checked, and calls super().
            return run(*arguments, **named)
        known = defaults | dict(zip(names, arguments))  # noqa: B905 (a keyword is slow)
        if named or len(known) < len(names):
            known = _bound(declared, run, arguments, named)
        first = check_signature(SIGNATURES[operator], known)
        if check_further:
            check_further(*map(known.get, further))
        if check_values and not by_kernel and first.is_cpu:
            check_values(*map(known.get, values))
        try:
            return run(*arguments, **named)
        except BadIndex:
            if check_values:
                check_values(*map(known.get, values))  # This says which value it is.
            raise

    return front


def _bound(
    declared: inspect.Signature, run: Any, arguments: tuple[Any, ...], named: dict[str, Any]
) -> dict[str, Any]:
    """A call's arguments by their `declared` names. `run` may name them otherwise, or take more."""
    with contextlib.suppress(ValueError):  # A compiled extension's function has no signature.
        given = inspect.signature(run).bind(*arguments, **named)
        given.apply_defaults()
        arguments, named = given.args, given.kwargs
    named = {name: value for name, value in named.items() if name in declared.parameters}
    bound = declared.bind(*(None, *arguments)[: len(declared.parameters)], **named)
    bound.apply_defaults()
    return bound.arguments


def check_signature(signature: Signature, known: dict[str, Any]) -> Any:
    """Adds the named sizes to `known`, which holds the arguments. Returns the first tensor."""
    first = device = None
    for rule in signature:
        value = known[rule.parameter]
        value = getattr(value, rule.field) if rule.field else value
        if isinstance(rule, Number):
            known[rule.name] = value
            most = rule.most(known) if callable(rule.most) else rule.most and known[rule.most]
            if value < rule.least or (most is not None and value > most):
                wanted = (
                    f"at least {rule.least}" if most is None else f"from {rule.least} to {most}"
                )
                raise ValueError(f"{rule.name} is {value}; it must be {wanted}")
        elif value is not None:
            if first is None:
                first, device = value, value.device
            if len(shape := value.shape) != len(rule.shape):
                raise _wrong_shape(rule, value, known)
            for dim, size in enumerate(rule.shape):
                length = size(known) if callable(size) else known.setdefault(size, shape[dim])
                if shape[dim] != length:
                    raise _wrong_shape(rule, value, known)
            dtype = sum_dtype(first.dtype) if rule.dtype == "sums" else rule.dtype or first.dtype
            if value.dtype != dtype:
                raise TypeError(f"{rule.name} has dtype {value.dtype}; it must be {dtype}")
            if value is not first and value.device != device:
                raise ValueError(f"{rule.name} is on {value.device}; it must be on {device}")
    return first


def _wrong_shape(rule: Array, tensor: Tensor, known: dict[str, Any]) -> ValueError:
    sizes = [size(known) if callable(size) else known.get(size, "any") for size in rule.shape]
    wanted = ", ".join(map(str, sizes))
    return ValueError(f"{rule.name} has shape {list(tensor.shape)}; it must be [{wanted}]")


# Values


def check_range(name: str, values: Tensor, low: int, high: int) -> None:
    """Every value is in [low, high). Off the CPU it is an assertion, so as not to wait."""
    if values.numel() == 0:
        return
    if not values.is_cpu:
        inside = (values.clamp(low, high - 1) == values).all()
        assert_on_device(inside, f"{name} is out of range")
        return
    least, most = values.aminmax()
    if (worst := int(least)) < low or (worst := int(most)) >= high:
        raise ValueError(f"{name} holds {worst}; its values must be from {low} to {high - 1}")


def trimmed(plan: Plan, rows: int) -> Plan:
    """A plan with a row for every assignment, cut down to `rows`, which must hold the live ones."""
    if rows == plan.order.shape[0]:
        return plan
    check_range("the count of live ids", plan.offsets[-1:], 0, rows + 1)
    return plan._replace(order=plan.order[:rows].clone())


def check_ids(ids: Tensor, groups: int) -> None:
    check_range("ids", ids, -1, groups)


def check_plan(plan: Plan) -> None:
    check_range("plan.order", plan.order, 0, plan.tokens * plan.top_k)
    _check_offsets(plan.offsets, plan.order)


def _check_offsets(offsets: Tensor, rows: Tensor) -> None:
    count = rows.shape[0]
    if not offsets.is_cpu:  # This takes half the launches of the checks below.
        ends = torch.cat([offsets[1:], offsets.new_full((1,), count)])
        sound = (offsets <= ends).all() & (offsets[0] == 0)
        assert_on_device(sound, "offsets must rise from 0 to at most the number of rows")
        return
    values = offsets.tolist()
    if values[0] == 0 and values[-1] <= count and values == sorted(values):
        return  # That is quicker than the checks below, which name the fault.
    check_range("offsets", offsets, 0, count + 1)
    check_range("offsets[0]", offsets[:1], 0, 1)
    check_range("offsets.diff()", offsets.diff(), 0, count + 1)


# What a signature cannot say


def _check_blocks(pre: Tensor, block: int) -> None:
    if pre.shape[1] % (2 * block):
        raise ValueError(f"pre has width {pre.shape[1]}; it must be a multiple of 2 × {block}")


def _check_written_in_place(tensor: Tensor, name: str = "error") -> None:
    if not tensor.is_contiguous():
        raise ValueError(f"{name} has stride {tensor.stride(0)}; it must be contiguous")


def _check_enough_bits(bits: Tensor, out: Tensor) -> None:
    _check_written_in_place(out, "out")
    if 0 in bits.shape[:2] or 8 * bits.shape[1:].numel() < out.shape[0]:
        raise ValueError(
            f"bits has shape {list(bits.shape)}; it needs a row of {out.shape[0]} bits or more"
        )


def _check_quantizable(x: Tensor) -> None:
    if not x.is_floating_point() or x.shape[1] < 1:
        raise ValueError(f"x is {x.dtype} {list(x.shape)}; it must be floats, in 1+ columns")


def _check_codes(*stacks: Quantized) -> None:
    for codes, scales, format, block, columns in stacks:
        if (kind := FORMATS.get(format)) is None:
            raise ValueError(f"format is {format!r}; it must be one of {list(FORMATS)}")
        check_block(format, block)
        if columns < 1 or codes.shape[2] != kind.words(columns):
            raise ValueError(f"codes has shape {list(codes.shape)}, which is not {columns} columns")
        wanted = kind.scale_dtype, (*codes.shape[:2], -(-columns // block)), codes.device
        if (found := (scales.dtype, tuple(scales.shape), scales.device)) != wanted:
            raise ValueError(f"scales has the dtype, shape and device {found}; it needs {wanted}")


# Each operator's check, and the arguments that it takes.
_FURTHER: dict[str, tuple[Callable[..., None], list[str]]] = {
    "grouped_mm_fp8": (_check_quantizable, ["a"]),
    "quantized_mm": (_check_codes, ["w"]),
    "quantized_mlp": (_check_codes, ["w_in", "w_out"]),
    "glu": (_check_blocks, ["pre", "block"]),
    "glu_backward": (_check_blocks, ["pre", "block"]),
    "compress_signs": (_check_written_in_place, ["error"]),
    "feed_back": (_check_written_in_place, ["error"]),
    "expand_signs": (_check_enough_bits, ["bits", "out"]),
    "quantize_rows": (_check_quantizable, ["x"]),
}
# The ids of `gate_backward` are not here: a kernel that takes them for addresses must check them.
_VALUES: dict[str, tuple[Callable[..., None], list[str]]] = {
    "sort": (check_ids, ["ids", "groups"]),
    "seats": (check_ids, ["ids", "groups"]),
    "gather": (check_plan, ["plan"]),
    "combine": (check_plan, ["plan"]),
    "grouped_mm": (_check_offsets, ["offsets", "a"]),
    "grouped_mm_fp8": (_check_offsets, ["offsets", "a"]),
    "grouped_weight_grad": (_check_offsets, ["offsets", "a"]),
    "quantized_mm": (_check_offsets, ["offsets", "a"]),
    "quantized_mlp": (check_plan, ["plan"]),
    "expert_mlp": (check_plan, ["plan"]),
    "expert_mlp_backward": (check_plan, ["plan"]),
}
