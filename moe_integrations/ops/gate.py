"""The router's two operators: its logits, and the gate that chooses experts from them."""

from typing import Any

import torch
from torch import Tensor

from moe_backends import GateGradients, GateRule, Gates, select
from moe_backends.records import as_dtype, empty_gates, sum_dtype
from moe_integrations.ops.library import operator, spelt_out


def precise_linear(x: Tensor, weight: Tensor, backend: str) -> Tensor:
    """x [T, D], weight [E, D] -> [T, E]"""
    if spelt_out():
        return x.to(_dtype(x, weight)) @ weight.to(_dtype(x, weight)).T
    return _precise_linear(x, weight, backend)


def _dtype(a: Tensor, b: Tensor) -> torch.dtype:
    return a.dtype if a.dtype == torch.float64 else sum_dtype(b.dtype)


def _operand_dtype(a: Tensor, b: Tensor) -> torch.dtype:
    """A product of two bf16 values is exact in fp32, so those need no widening."""
    return a.dtype if a.dtype == b.dtype == torch.bfloat16 else _dtype(a, b)


@operator
def _precise_linear(x: Tensor, weight: Tensor, backend: str) -> Tensor:
    dtype = _operand_dtype(x, weight)
    return select(x.device, backend).linear(as_dtype(x, dtype), as_dtype(weight, dtype))


@operator
def _precise_weight_grad(x: Tensor, dy: Tensor, backend: str) -> Tensor:
    return select(x.device, backend).linear_weight_grad(as_dtype(x, dy.dtype), dy)


_precise_linear.register_fake(
    lambda x, weight, _: x.new_empty(x.shape[0], weight.shape[0], dtype=_dtype(x, weight))
)
_precise_weight_grad.register_fake(
    lambda x, dy, _: dy.new_empty(dy.shape[1], x.shape[1], dtype=sum_dtype(dy.dtype))
)


def _save_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, ctx.backend = inputs
    ctx.save_for_backward(x, weight)


def _linear_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    dy, dx, dweight = as_dtype(dy, _operand_dtype(x, weight)), None, None
    if ctx.needs_input_grad[0]:
        dx = as_dtype(_precise_linear(dy, weight.T, ctx.backend), x.dtype)
    if ctx.needs_input_grad[1]:
        dweight = as_dtype(_precise_weight_grad(x, dy, ctx.backend), weight.dtype)
    return dx, dweight, None


_precise_linear.register_autograd(_linear_backward, setup_context=_save_linear)


def gate(
    logits: Tensor, mask: Tensor | None, bias: Tensor | None, rule: GateRule, backend: str
) -> Gates:
    """logits [T, E], the real tokens' mask [T], and a bias [E] on the choice."""
    bias = None if bias is None else bias.to(sum_dtype(logits.dtype))
    return Gates(*_gate(logits, mask, bias, *rule, backend))


@operator
def _gate(
    logits: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    k: int,
    sigmoid: bool,
    normalize: bool,
    scale: float,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    rule = GateRule(k, sigmoid, normalize, scale)
    return select(logits.device, backend).gate(logits, mask, bias, rule)


@operator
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
    backend: str,
) -> Tensor:
    grads = GateGradients(dweights, dprobs, dimportance, dz)
    rule = GateRule(k, sigmoid, normalize, scale)
    return select(logits.device, backend).gate_backward(grads, logits, mask, ids, rule)


_gate.register_fake(lambda logits, _mask, _bias, k, *_: tuple(empty_gates(logits, k)))
_gate_backward.register_fake(lambda logits, *_: logits.new_empty(logits.shape))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, mask, _, *ctx.rest = inputs
    gates = Gates(*output)
    ctx.save_for_backward(logits, mask, gates.ids)
    ctx.mark_non_differentiable(gates.entropy)
    ctx.set_materialize_grads(False)  # Most calls use neither `probs` nor `z`.


def _backward(ctx: Any, *outputs: Any) -> tuple[Tensor | None, ...]:
    by = Gates(*outputs)
    grad = _gate_backward(*ctx.saved_tensors, by.weights, by.probs, by.importance, by.z, *ctx.rest)
    return grad, *[None] * 7


_gate.register_autograd(_backward, setup_context=_save)
