"""FSDP2 for experts: each rank's part is sharded further, over the ranks that hold that part."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from moe_backends._torch import make_fsdp_root, traceless_fsdp_forward
from moe_integrations._patching import patch
from moe_integrations.collectives.groups import default_device_type
from moe_integrations.experts.custom import connect_inside_unit
from moe_integrations.experts.mlp import MLP
from moe_integrations.layer.base import ShardableLayer, layers_in
from moe_integrations.layer.moe import MoE
from moe_integrations.parallel.tensors import sharded_layers
from moe_integrations.parallel.units import make_units, units_in

# In torch 2.8, gloo's reduce-scatter sums when FSDP2 asks it to average.
_AVERAGING_IS_BROKEN = torch.__version__ < "2.9"


def shard_over_replicas(
    model: nn.Module, mesh_on: Callable[[str], DeviceMesh], options: dict[str, Any]
) -> None:
    """Collective. `options` are those of `fully_shard`."""
    from torch.distributed.fsdp import MixedPrecisionPolicy  # Slow to import.
    from torch.distributed.tensor import Shard

    for name, shardable in layers_in(model, ShardableLayer).items():
        if shardable.common_parameters():
            raise ValueError(
                f"The experts of {name} have adapters or parameters in common, which FSDP2 cannot "
                "shard; use fsdp=False"
            )
    # Routing weights come in with the tokens, and must stay in fp32.
    policy = options.get("mp_policy", MixedPrecisionPolicy())
    options = options | {"mp_policy": dataclasses.replace(policy, cast_forward_inputs=False)}
    units: dict[nn.Module, dict[str, Any]] = {}
    for layer, placement in sharded_layers(model):

        def even_dim(parameter: nn.Parameter, replicas: int = placement.replicas) -> Shard:
            """A rank may have fewer experts than replicas, so the first dimension may not do."""
            return Shard(next((d for d, n in enumerate(parameter.shape) if n % replicas == 0), 0))

        experts = layer.experts
        for module in experts if isinstance(experts, nn.ModuleList) else [experts]:
            first = next(module.parameters(), None)
            if first is not None and not hasattr(module, "unshard") and module not in units:
                if isinstance(layer, MoE) and not isinstance(module, MLP):
                    module.register_forward_hook(connect_inside_unit)  # FSDP2's hook follows it.
                mesh = mesh_on(default_device_type() if first.is_meta else first.device.type)
                units[module] = dict(mesh=mesh, **{"shard_placement_fn": even_dim} | options)
    make_units(units)

    def once(*_: object) -> None:  # By then the caller has made the dense units too.
        repair_averaging(model)
        for handle in handles:
            handle.remove()

    if _AVERAGING_IS_BROKEN:  # A model may be entered by another method than `forward`.
        entries = model, *(layer for layer, _ in sharded_layers(model))
        handles = [entry.register_forward_pre_hook(once) for entry in entries]


def repair_averaging(model: nn.Module) -> None:
    """Where it must, makes each unit of FSDP2 sum its gradients, and then divide them."""
    for unit in units_in(model) if _AVERAGING_IS_BROKEN else ():
        unit.set_force_sum_reduction_for_comms(True)


@contextlib.contextmanager
def kept_gathered(model: nn.Module) -> Iterator[None]:
    """Collective. Inside, a forward pass runs none of FSDP2's collectives, and leaves no trace.

    FSDP2 prefetches in backward by the list of forward calls, so unequal lists would hang later.
    """
    units = units_in(model)
    with contextlib.ExitStack() as stack:
        if units:
            make_fsdp_root(units[0])
        for unit in units:
            unit.unshard()
            stack.callback(unit.reshard)
            for target, values in traceless_fsdp_forward(unit):
                stack.enter_context(patch(target, **values))
        yield
