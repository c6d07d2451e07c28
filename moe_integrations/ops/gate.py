"""Scores, top-k, weights and statistics as one operator. Backward keeps the logits and the ids."""

from typing import Any

from torch import Tensor

from moe_backends import GateGradients, GateRule, Gates, select
from moe_backends.records import empty_gates, sum_dtype
from moe_integrations.ops.library import operator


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
