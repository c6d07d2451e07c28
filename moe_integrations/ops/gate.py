"""The router's two operators: its logits, and the gate that chooses experts from them."""

from typing import Any

import torch
from torch import Tensor

from moe_backends import Backend, GateGradients, GateRule, Gates
from moe_backends.records import as_dtype, empty_gates, sum_dtype
from moe_integrations.ops.library import Operator, saving


def _operand_dtype(a: Tensor, b: Tensor) -> torch.dtype:
    """A product of two bf16 values is exact in fp32, so those need no widening."""
    keeps = a.dtype == torch.float64 or a.dtype == b.dtype == torch.bfloat16
    return a.dtype if keeps else sum_dtype(b.dtype)


@Operator
def precise_linear(x: Tensor, weight: Tensor, backend: Backend) -> Tensor:
    """x [T, D], weight [E, D] -> [T, E] in at least fp32. Backward keeps no fp32 copy of x."""
    dtype = _operand_dtype(x, weight)
    return backend.linear(as_dtype(x, dtype), as_dtype(weight, dtype))


@Operator
def _precise_weight_grad(x: Tensor, dy: Tensor, backend: Backend) -> Tensor:
    return backend.linear_weight_grad(as_dtype(x, dy.dtype), dy)


def _linear_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    dy, dx, dweight = as_dtype(dy, _operand_dtype(x, weight)), None, None
    if ctx.needs_input_grad[0]:
        dx = as_dtype(precise_linear(dy, weight.T, *ctx.rest), x.dtype)
    if ctx.needs_input_grad[1]:
        dweight = as_dtype(_precise_weight_grad(x, dy, *ctx.rest), weight.dtype)
    return dx, dweight, None


precise_linear.register_autograd(_linear_backward, saving(0, 2))
precise_linear.register_fake(
    lambda x, w, _: x.new_empty(x.shape[0], w.shape[0], dtype=sum_dtype(_operand_dtype(x, w)))
)
_precise_weight_grad.register_fake(
    lambda x, dy, _: dy.new_empty(dy.shape[1], x.shape[1], dtype=sum_dtype(dy.dtype))
)


@Operator
def gate(
    logits: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    k: int,
    sigmoid: bool,
    normalize: bool,
    scale: float,
    backend: Backend,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """logits [T, E], the real tokens' mask [T], a bias [E] on the choice -> `Gates`' fields."""
    bias = None if bias is None else as_dtype(bias, sum_dtype(logits.dtype))
    return backend.gate(logits, mask, bias, GateRule(k, sigmoid, normalize, scale))


@Operator
def _gate_backward(
    logits: Tensor,
    mask: Tensor | None,
    ids: Tensor,
    dweights: Tensor | None,
    dprobs: Tensor | None,
    dimportance: Tensor | None,
    dz: Tensor | None,
    k: int,
    sigmoid: bool,
    normalize: bool,
    scale: float,
    backend: Backend,
) -> Tensor:
    grads = GateGradients(dweights, dprobs, dimportance, dz)
    return backend.gate_backward(grads, logits, mask, ids, GateRule(k, sigmoid, normalize, scale))


def _backward(ctx: Any, *outputs: Any) -> tuple[Tensor | None, ...]:
    by, (_bias, *rest) = Gates(*outputs), ctx.rest
    grad = _gate_backward(*ctx.saved_tensors, by.weights, by.probs, by.importance, by.z, *rest)
    return grad, *[None] * 7


_FIELD = Gates._fields.index
gate.register_autograd(_backward, saving(0, 2, kept=_FIELD("ids"), constant=_FIELD("entropy")))
gate.register_fake(lambda logits, _mask, _bias, k, *_: tuple(empty_gates(logits, k)))
_gate_backward.register_fake(lambda logits, *_: logits.new_empty(logits.shape))
