"""Computes an experts module of transformers from its own parameters, however it stores them."""

from typing import Any

import torch
from torch import Tensor, nn

from moe_backends import MLPParameters, Plan
from moe_backends.records import parameters_as
from moe_integrations._toolkit.layers import (
    Parameters,
    ShardSpec,
    Updates,
    combine,
    for_slices,
    quantized_parameters,
    scale_gradient,
    shape_of_weight,
    spelt_out,
    unfused_rows,
    updated_mlp,
)
from moe_integrations._toolkit.ranks import Slices
from moe_integrations.huggingface.activations import fused_activation, warn_of_slow_path


def is_experts(module: nn.Module) -> bool:
    """Whether `module` uses the experts interface. A wrapper that forwards attributes does not."""
    return {"has_gate", "is_transposed", "is_concatenated"} <= vars(module).keys()


def parameters_of(experts: Any) -> Parameters:
    """Views of the parameters, as [E, out, in]."""
    names = names_of(experts)
    w_in, w_out, *biases = (getattr(experts, name) for name in names)
    if quantized := quantized_parameters(experts, *biases):
        return quantized
    if experts.is_transposed:
        w_in, w_out = w_in.mT, w_out.mT
    return MLPParameters(w_in, w_out, *biases)


def slicing_of(experts: Any, count: int) -> tuple[int, dict[str, ShardSpec]] | None:
    """The hidden size and the cuts of `count` experts, unless a norm needs their whole output."""
    if _has_norm(experts):
        return None
    rows, columns = (2, 1) if experts.is_transposed else (1, 2)
    sliced = [(rows, _halves(experts)), (columns, 1), (1, _halves(experts)), (1, 1)]
    return shape_of_weight(experts, "down_proj")[columns], {
        name: ShardSpec((count, *shape_of_weight(experts, name)[1:]), *how)
        for name, how in zip(names_of(experts), sliced, strict=False)
    }


def compute(
    experts: Any,
    x: Tensor,
    plan: Plan,
    weights: Tensor,
    stored_updates: Updates,
    slices: Slices | None = None,
    common_scale: int = 1,
) -> Tensor:
    """x [T, D], weights [T, k] -> [T, D].

    Args:
        stored_updates: of the weights as `experts` names and stores them.
        common_scale: for the gradient of a common norm.
    """
    parameters = for_slices(parameters_of(experts), _halves(experts), slices)
    parameters = parameters_as(parameters, x.dtype)
    updates = {
        "w_out" if name == "down_proj" else "w_in": u.transposed() if experts.is_transposed else u
        for name, u in stored_updates.items()
    }
    if (activation := _fused_activation(experts)) is not None:
        return updated_mlp(x, weights, plan, parameters, updates, activation, "auto")

    activate = experts._apply_gate if experts.has_gate else experts.act_fn
    rows = unfused_rows(x, plan, parameters, activate, "auto", updates)
    if _has_norm(experts):
        row_numbers = torch.arange(rows.shape[0], device=rows.device)
        ids = torch.bucketize(row_numbers, plan.offsets[1:-1], right=True)
        normed = experts._apply_post_expert_norm(scale_gradient(rows, 1 / common_scale), ids)
        rows = scale_gradient(normed, common_scale).to(x.dtype)
    return combine(rows, plan, weights)


def names_of(experts: Any) -> list[str]:
    weights = ["gate_up_proj" if experts.has_gate else "up_proj", "down_proj"]
    return weights + [f"{name}_bias" for name in weights if experts.has_bias]


def _halves(experts: Any) -> int:
    """Interleaved halves are cut as one: a slice holds whole pairs."""
    return 2 if experts.has_gate and experts.is_concatenated else 1


def _has_norm(experts: Any) -> bool:
    return getattr(experts, "has_post_expert_norm", False)


def _fused_activation(experts: Any) -> str | None:
    if _has_norm(experts):
        return warn_of_slow_path(type(experts).__name__, "it has a norm on each expert's output")
    return None if spelt_out() else fused_activation(experts)
