"""The fused expert MLP. Backward keeps the inputs and the first product, and nothing else."""

from typing import Any

import torch
from torch import Tensor

from moe_backends import Backend, MLPParameters, Plan
from moe_backends.activations import BASIC
from moe_backends.records import as_dtype, dense, sum_dtype
from moe_backends.registry import fusing
from moe_integrations.ops.library import Operator, needs_backward, saving


def expert_mlp(
    x: Tensor, weights: Tensor, plan: Plan, parameters: MLPParameters, activation: str, backend: str
) -> Tensor:
    """x [T, D], weights [T, k] -> [T, D_out] = Σ weight · expert(x)."""
    w_in, w_out, bias_in, bias_out = parameters
    weights = as_dtype(weights, sum_dtype(x.dtype))
    inputs = x, weights, dense(w_in), dense(w_out), bias_in, bias_out
    save = needs_backward(*inputs)
    return _expert_mlp(*inputs, plan.order, plan.offsets, activation, backend, save)[0]


@Operator
def _expert_mlp(
    x: Tensor,
    weights: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    bias_in: Tensor | None,
    bias_out: Tensor | None,
    order: Tensor,
    offsets: Tensor,
    activation: str,
    backend: Backend,
    save: bool,
) -> tuple[Tensor, Tensor]:
    plan = Plan(order, offsets, *weights.shape)
    parameters = MLPParameters(w_in, w_out, bias_in, bias_out)
    backend = backend if activation in BASIC else fusing(backend, activation)
    return backend.expert_mlp(x, weights, plan, parameters, activation, save)


@Operator
def _expert_mlp_backward(
    dy: Tensor,
    saved: Tensor,
    order: Tensor,
    offsets: Tensor,
    x: Tensor,
    weights: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    bias_in: Tensor | None,
    bias_out: Tensor | None,
    wanted: list[bool],
    activation: str,
    backend: Backend,
) -> list[Tensor]:
    """Returns the wanted gradients only."""
    plan = Plan(order, offsets, *weights.shape)
    parameters = MLPParameters(w_in, w_out, bias_in, bias_out)
    backend = backend if activation in BASIC else fusing(backend, activation)
    grads = backend.expert_mlp_backward(dy, saved, x, weights, plan, parameters, activation, wanted)
    return [grad for grad in grads if grad is not None]


@_expert_mlp.register_fake
def _shapes(x: Tensor, _: Tensor, w_in: Tensor, w_out: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    order, save = rest[2], rest[-1]
    y = x.new_empty(x.shape[0], w_out.shape[1])
    return y, x.new_empty(order.shape[0] if save else 0, w_in.shape[1])


@_expert_mlp_backward.register_fake
def _backward_shapes(*arguments: Any) -> list[Tensor]:
    inputs, wanted = arguments[4:10], arguments[10]
    chosen = (t for t, want in zip(inputs, wanted, strict=True) if want)
    return [torch.empty_like(t) if t.ndim == 3 else t.new_empty(t.shape) for t in chosen]


def _backward(ctx: Any, dy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    *inputs, order, offsets, saved = ctx.saved_tensors
    if dy is None:
        return (None,) * 11
    wanted = list(ctx.needs_input_grad[:6])
    grads = iter(_expert_mlp_backward(dy, saved, order, offsets, *inputs, wanted, *ctx.rest[:2]))
    return *[next(grads) if want else None for want in wanted], *[None] * 5


_expert_mlp.register_autograd(_backward, saving(0, 8, kept=1, constant=1))
