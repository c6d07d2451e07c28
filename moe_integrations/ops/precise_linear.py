"""x Wᵀ in at least fp32, also under autocast. Backward keeps x as it came, not an fp32 copy."""

from typing import Any

import torch
from torch import Tensor

from moe_backends import select
from moe_backends.records import sum_dtype
from moe_integrations.ops.library import exporting_to_onnx, operator


def precise_linear(x: Tensor, weight: Tensor, backend: str) -> Tensor:
    """x [T, D], weight [E, D] -> [T, E]"""
    if exporting_to_onnx():
        return x.to(_dtype(x, weight)) @ weight.to(_dtype(x, weight)).T
    return _precise_linear(x, weight, backend)


def _dtype(a: Tensor, b: Tensor) -> torch.dtype:
    return sum_dtype(torch.promote_types(a.dtype, b.dtype))


def _operand_dtype(a: Tensor, b: Tensor) -> torch.dtype:
    """A product of two bf16 values is exact in fp32, so those need no widening."""
    return a.dtype if a.dtype == b.dtype == torch.bfloat16 else _dtype(a, b)


@operator
def _precise_linear(x: Tensor, weight: Tensor, backend: str) -> Tensor:
    dtype = _operand_dtype(x, weight)
    return select(x.device, backend).linear(x.to(dtype), weight.to(dtype))


@operator
def _precise_weight_grad(x: Tensor, dy: Tensor, backend: str) -> Tensor:
    return select(x.device, backend).linear_weight_grad(x.to(dy.dtype), dy)


_precise_linear.register_fake(
    lambda x, weight, _: x.new_empty(x.shape[0], weight.shape[0], dtype=_dtype(x, weight))
)
_precise_weight_grad.register_fake(
    lambda x, dy, _: dy.new_empty(dy.shape[1], x.shape[1], dtype=sum_dtype(dy.dtype))
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, ctx.backend = inputs
    ctx.save_for_backward(x, weight)


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    dy, dx, dweight = dy.to(_operand_dtype(x, weight)), None, None
    if ctx.needs_input_grad[0]:
        dx = _precise_linear(dy, weight.T, ctx.backend).to(x.dtype)
    if ctx.needs_input_grad[1]:
        dweight = _precise_weight_grad(x, dy, ctx.backend).to(weight.dtype)
    return dx, dweight, None


_precise_linear.register_autograd(_backward, setup_context=_save)
