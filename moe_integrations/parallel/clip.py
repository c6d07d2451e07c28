"""Gradient clipping by the norm that one process would find."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moe_backends.records import sum_dtype, widest_dtype
from moe_integrations._checks import check_number
from moe_integrations.collectives.all_to_all import all_to_all
from moe_integrations.collectives.dtensors import is_dtensor, local
from moe_integrations.parallel.tensors import held_experts


@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    *,
    parameters: Iterable[Tensor] | None = None,
    stages: ProcessGroup | None = None,
) -> Tensor:
    """Collective. torch's `clip_grad_norm_`, with every rank's experts in the norm, each once.

    Args:
        parameters: some of the model's, by default all.
        stages: in a pipeline, the group with one rank from each stage.
    """
    if max_norm != math.inf:
        check_number("max_norm", max_norm, 0)
    if not (norm_type := float(norm_type)) > 0:
        raise ValueError(f"norm_type is {norm_type}; it must be above 0, or inf")
    held = held_experts(model)
    parameters = list(model.parameters() if parameters is None else parameters)
    if not parameters:
        return torch.tensor(0.0)

    # Keyed by parameters, not gradients, so that a rank with no gradient still takes part.
    grads_by_groups: dict[tuple[ProcessGroup, ...], list[Tensor]] = defaultdict(list)
    for parameter in parameters:
        groups = _sharding_groups(parameter)
        if id(parameter) in held:
            groups += (held[id(parameter)].placement.group("exchange"),)
        grads = grads_by_groups[groups]
        if parameter.grad is not None and (grad := local(parameter.grad)).numel():
            grads.append(grad)

    norms, device = [], parameters[0].device
    for groups, grads in grads_by_groups.items():
        norm = nn.utils.get_total_norm(grads, norm_type).to(device, widest_dtype(device))
        norms.append(norm_over(groups, norm, norm_type))
    total = norm_over([stages] if stages else [], torch.stack(norms).norm(norm_type), norm_type)
    total = total.to(
        sum_dtype(functools.reduce(torch.promote_types, (p.dtype for p in parameters)))
    )
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"The norm of the gradients is {total.item()}, so they cannot be clipped"
        )

    factor = (max_norm / (total + 1e-6)).clamp(max=1)
    for grads in grads_by_groups.values():
        for grad in grads:
            grad.mul_(factor.to(grad.device))
    return total


def _sharding_groups(parameter: Any) -> tuple[ProcessGroup, ...]:
    if not is_dtensor(parameter):
        return ()
    placements = enumerate(parameter.placements)
    return tuple(parameter.device_mesh.get_group(d) for d, p in placements if not p.is_replicate())


def norm_over(groups: Iterable[ProcessGroup], norm: Tensor, norm_type: float) -> Tensor:
    """The norm of the ranks' norms. Gathering them keeps a NaN, which a maximum might lose."""
    for group in groups:
        ones = [1] * group.size()
        norm = all_to_all(norm.expand(group.size()), ones, ones, group).norm(norm_type)
    return norm
