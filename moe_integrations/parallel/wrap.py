"""One call from a model to a model that trains on all ranks."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from moe_backends._torch import ignored_by_ddp
from moe_integrations._checks import check_dtype
from moe_integrations.collectives.dtensors import is_dtensor
from moe_integrations.collectives.groups import default_device_type, device_of, from_every_rank
from moe_integrations.collectives.half import HALF_DTYPES, HalfHookState, half_hook
from moe_integrations.layer.base import ShardableLayer, layers_in
from moe_integrations.parallel.facts import require_same_trained
from moe_integrations.parallel.fsdp import make_units, repair_averaging
from moe_integrations.parallel.gradients import follower_of
from moe_integrations.parallel.layout import Layout
from moe_integrations.parallel.shard import shard_experts
from moe_integrations.parallel.start import copy_from_rank0, materialize
from moe_integrations.parallel.state import own_state_dict
from moe_integrations.parallel.tensors import held_experts


def parallelize(
    model: nn.Module,
    expert_parallel: int | str = "auto",
    expert_slices: int = 1,
    *,
    mesh: DeviceMesh | None = None,
    fsdp: bool = False,
    reduce_dtype: torch.dtype | str | None = None,
    wrapper_options: Mapping[str, Any] | None = None,
    **layout_options: Any,
) -> nn.Module:
    """Collective. `shard_experts`, then DistributedDataParallel for the dense weights.

    Gradients are those of the mean over ranks of each rank's loss. `MoE` layers on the meta device
    are allocated beside the other weights, each rank's own experts only. A model in which nothing
    trains needs no DDP, and is returned itself.

    Args:
        fsdp: use FSDP2 instead, in place, for the dense weights and the experts' replicas.
        reduce_dtype: gradients are averaged in "fp16" or "bf16", which halves their bytes.
        wrapper_options: for DistributedDataParallel or `fully_shard`.
        layout_options: for `shard_experts`.
    """
    wire = checked_reduce_dtype(reduce_dtype)
    if not fsdp:
        refuse_dtensors(model)
    layout = shard_experts(model, expert_parallel, expert_slices, mesh=mesh, **layout_options)
    real = (p.device for p in model.parameters() if not p.is_meta)
    materialize(model, next(real, device_of(None, default_device_type())), layout.group("all"))
    if on_meta := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
        raise ValueError(f"{on_meta[0]} is on the meta device; only MoE layers may be")
    if fsdp:
        return fully_shard_model(model, layout, mesh, dict(wrapper_options or {}), wire)
    if not any(parameter.requires_grad for parameter in model.parameters()):  # DDP would refuse.
        _ddp_group(model, layout)
        return model
    build = functools.partial(DistributedDataParallel, model)
    return wrap_in_ddp(model, layout, build, wrapper_options or {}, wire)


def refuse_dtensors(model: nn.Module) -> None:
    if any(map(is_dtensor, model.parameters())):
        raise ValueError("fsdp is False, but DDP cannot hold the model's DTensors; use fsdp=True")


def checked_reduce_dtype(value: torch.dtype | str | None) -> torch.dtype | None:
    return None if value is None else HALF_DTYPES[check_dtype("reduce_dtype", value, HALF_DTYPES)]


def wrap_in_ddp(
    model: nn.Module,
    layout: Layout,
    build: Callable[..., DistributedDataParallel],
    options: Mapping[str, Any],
    reduce_dtype: torch.dtype | None,
) -> DistributedDataParallel:
    """Collective. Has `build(**options)` wrap the sharded `model`, and adds the replicas' DDP."""
    ddp = build(**{"process_group": _ddp_group(model, layout), **options})
    layout.sync_replicas(ddp)
    if reduce_dtype is not None and ddp.skip_all_reduce_unused_params:
        raise ValueError("reduce_dtype needs every bucket; use skip_all_reduce_unused_params=False")
    for wrapper in (ddp, follower_of(ddp)):
        if wrapper is not None and reduce_dtype is not None:
            state = HalfHookState(wrapper.process_group, reduce_dtype)
            wrapper.register_comm_hook(state, half_hook)
    return ddp


def _ddp_group(model: nn.Module, layout: Layout) -> ProcessGroup:
    """Collective. The group for DDP, and rank 0's dense weights where DDP will not bring them.

    DDP refuses a model with nothing to average, so if only the experts train, it gets those.
    """
    _require_same_trained(model, layout)
    held = held_experts(model)
    if any(p.requires_grad and id(p) not in held for p in model.parameters()):
        # Tensor-parallel ranks are averaged too, since a GPU may round their gradients differently.
        return layout.group("dense")
    for tensor in _dense_tensors(model):
        copy_from_rank0(tensor, layout.group("all"))
    here = {name for name, p in model.named_parameters() if id(p) in held and p.numel()}
    ignored = ignored_by_ddp(model)
    ignored[:] = [name for name in ignored if name not in here]
    return layout.group("replicas")


def fully_shard_model(
    model: nn.Module,
    layout: Layout,
    mesh: DeviceMesh | None,
    options: dict[str, Any],
    reduce_dtype: torch.dtype | None = None,
) -> nn.Module:
    """Collective. FSDP2, with units for each layer's experts, each block, and the rest."""
    from torch.distributed.fsdp import MixedPrecisionPolicy  # Slow to import.

    _require_same_trained(model, layout)
    if reduce_dtype is not None:
        policy = options.get("mp_policy", MixedPrecisionPolicy())
        options = options | {"mp_policy": dataclasses.replace(policy, reduce_dtype=reduce_dtype)}
    for tensor in _dense_tensors(model):
        copy_from_rank0(tensor, layout.group("all"))
    layout.fully_shard_experts(model, **options)
    if mesh is not None and mesh.mesh_dim_names and layout.tensor_parallel > 1:
        if mesh.ndim != 2:
            raise ValueError(
                f"mesh has {mesh.ndim} dimensions; with fsdp and tensor_parallel it needs 2"
            )
        data_mesh = mesh[mesh.mesh_dim_names[0]]  # It must descend from the tensor-parallel mesh.
    else:
        data_mesh = layout.data_mesh(next(model.parameters()).device.type)
    make_units({block: dict(mesh=data_mesh, **options) for block in _blocks(model)})
    repair_averaging(model)
    model.register_load_state_dict_pre_hook(_distribute_full_tensors)
    return model


def _require_same_trained(model: nn.Module, layout: Layout) -> None:
    """Collective. Ranks would wait for the gradient of a copy that one of them has frozen."""
    held = held_experts(model)
    own = {name: id(p) not in held for name, p in model.named_parameters() if p.requires_grad}
    every = list(zip(layout.ranks, from_every_rank(own, layout.group("all")), strict=True))
    require_same_trained({r: [n for n, dense in names.items() if dense] for r, names in every})
    for first in range(layout.exchange_size):
        require_same_trained(dict(every[first :: layout.exchange_size]))


def _distribute_full_tensors(
    model: nn.Module, state: dict[str, Any], prefix: str, *_: object
) -> None:
    if not prefix:
        state.update(own_state_dict(model, state))


def _dense_tensors(model: nn.Module) -> list[Any]:
    held = held_experts(model)
    return [t for t in (*model.parameters(), *model.buffers()) if id(t) not in held]


def _blocks(model: nn.Module) -> list[nn.Module]:
    """The entries of module lists that hold an MoE layer, innermost first, then the model."""
    lists = layers_in(model, nn.ModuleList).values()
    blocks = [block for modules in lists if layers_in(modules, ShardableLayer) for block in modules]
    callable_blocks = [b for b in blocks if not isinstance(b, nn.ModuleList | nn.ModuleDict)]
    return list(dict.fromkeys([*reversed(callable_blocks), model]))
