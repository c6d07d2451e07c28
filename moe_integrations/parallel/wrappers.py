"""Keeps DDP and FSDP2 from treating different experts as copies of each other."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from moe_integrations.layer.base import ExpertLayer
from moe_integrations.parallel.replicas import follower_of
from moe_integrations.parallel.tensors import held_experts, is_dtensor, local_modules


def hide_experts_from_ddp(model: nn.Module) -> None:
    """Puts the sharded experts on the list that a DDP wrapper round `model` leaves alone."""
    held = held_experts(model)
    tensors = (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    )
    names = {name for name, tensor in tensors if id(tensor) in held}
    names.update(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    model._ddp_params_and_buffers_to_ignore = sorted(names)  # type: ignore[assignment]


def refuse_mixed_experts(layer: ExpertLayer, _: object) -> None:
    """A forward pre-hook: raises if a wrapper mixes different experts, or leaves replicas apart."""
    check: Any = torch.compiler.disable(_check) if torch.compiler.is_compiling() else _check
    check(layer)


def _check(layer: ExpertLayer) -> None:
    placement, ddp = layer.placement, DistributedDataParallel._active_ddp_module
    module = local_modules(layer)[0]
    parameter = next(module.parameters(), None)
    if placement is None or parameter is None:
        return
    if ddp is not None and parameter.requires_grad:
        averaged = id(parameter) in map(id, ddp._module_parameters)
        peers = set(dist.get_process_group_ranks(ddp.process_group)) if averaged else set()
        if len(peers.intersection(placement.members("exchange"))) > 1:
            raise ValueError(
                "DistributedDataParallel has overwritten this rank's experts with rank 0's. Build "
                "the model again and use parallelize(model), or shard the module that DDP wraps"
            )
        if not averaged and placement.replicas > 1 and follower_of(ddp) is None:
            raise ValueError(
                f"The experts have {placement.replicas} replicas, which DistributedDataParallel "
                "does not average. Use parallelize(model), or call layout.sync_replicas(ddp)"
            )
    if getattr(module, "_is_fsdp_managed_module", False) and placement.exchange_size > 1:
        own_unit = hasattr(module, "unshard")
        mesh = parameter.device_mesh.mesh.flatten().tolist() if is_dtensor(parameter) else None  # type: ignore[attr-defined]
        if not own_unit or mesh not in (None, list(placement.members("replicas"))):
            raise ValueError(
                "FSDP2 has mixed different ranks' experts. Build the model again, and call "
                "layout.fully_shard_experts(model) before fully_shard(model)"
            )
