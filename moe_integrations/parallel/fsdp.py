"""FSDP2: units for the experts, over the ranks that hold the same ones, and for other modules."""

import contextlib
import dataclasses
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from moe_backends._torch import (
    after_backward,
    hide_fsdp_from_selective_checkpointing,
    make_fsdp_root,
    traceless_fsdp_forward,
)
from moe_integrations._patching import patch
from moe_integrations.collectives.dtensors import local
from moe_integrations.collectives.groups import default_device_type
from moe_integrations.experts.custom import connect_inside_unit
from moe_integrations.experts.mlp import MLP
from moe_integrations.layer.adapters import factors_of
from moe_integrations.layer.base import ShardableLayer, layers_in
from moe_integrations.layer.moe import MoE
from moe_integrations.parallel.tensors import sharded_layers

# In torch 2.8, gloo's reduce-scatter sums when FSDP2 asks it to average.
_AVERAGING_IS_BROKEN = torch.__version__ < "2.9"


def shard_over_replicas(
    model: nn.Module, mesh_on: Callable[[str], DeviceMesh], options: dict[str, Any]
) -> None:
    """Collective. `options` are those of `fully_shard`."""
    from torch.distributed.fsdp import MixedPrecisionPolicy  # Slow to import.
    from torch.distributed.tensor import Shard

    for name, shardable in layers_in(model, ShardableLayer).items():
        # An adapter's factors stay outside the experts' unit, as dense weights. A norm is inside.
        if set(shardable.common_parameters()) - set(factors_of(shardable.adapters)):
            raise ValueError(
                f"The experts of {name} have parameters in common, which FSDP2 cannot shard; use "
                "fsdp=False"
            )
    # Routing weights come in with the tokens, and must stay in fp32.
    policy = options.get("mp_policy", MixedPrecisionPolicy())
    options = options | {"mp_policy": dataclasses.replace(policy, cast_forward_inputs=False)}
    units: dict[nn.Module, dict[str, Any]] = {}
    for layer, placement in sharded_layers(model):

        def even_dim(parameter: nn.Parameter, replicas: int = placement.replicas) -> Shard:
            """A rank may have fewer experts than replicas, so the first dimension may not do."""
            return Shard(next((d for d, n in enumerate(parameter.shape) if n % replicas == 0), 0))

        experts = layer.bare_experts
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


def units_in(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "unshard")]


def make_units(options_of: dict[nn.Module, dict[str, Any]]) -> None:
    """Collective. `fully_shard` on each module, innermost first, with options that hold a mesh.

    A unit's trainable parameters must have one dtype. If some unit's do not, those that lack the
    commonest dtype stay whole, and their gradients are averaged here. Units of their own would not
    do, since a module may hold two dtypes, or read a child's weight without calling it.
    """
    from torch.distributed.fsdp import fully_shard  # Slow to import.

    trained = _trained_by_each(options_of)
    sharded_dtype = _commonest_dtype_if_mixed(list(trained.values()))
    for module, options in options_of.items():
        whole = {p for p in trained[module] if sharded_dtype not in (None, p.dtype)}
        if whole:
            options = options | {"ignored_params": whole.union(options.get("ignored_params") or ())}
            _average_gradients(module, whole, options["mesh"].get_group())
        fully_shard(module, **options)
        hide_fsdp_from_selective_checkpointing(module)


def _trained_by_each(options_of: dict[nn.Module, dict[str, Any]]) -> dict[nn.Module, list[Tensor]]:
    """The trainable parameters that no unit further in has taken."""
    trained, taken = dict[nn.Module, list[Tensor]](), set[Tensor]()
    for module, options in options_of.items():
        taken.update(p for unit in units_in(module) for p in unit.parameters())
        taken.update(options.get("ignored_params") or ())
        trained[module] = [p for p in module.parameters() if p.requires_grad and p not in taken]
        taken.update(trained[module])
    return trained


def _commonest_dtype_if_mixed(units: Sequence[Sequence[Tensor]]) -> torch.dtype | None:
    """One for all units, since a GPU's optimizers cannot step both kinds of tensor in one dtype."""
    if all(len({p.dtype for p in unit}) <= 1 for unit in units):
        return None
    sizes = Counter[torch.dtype]()
    for parameter in (p for unit in units for p in unit):
        sizes[parameter.dtype] += parameter.numel()
    return sizes.most_common(1)[0][0]


def _average_gradients(unit: nn.Module, parameters: set[Tensor], group: ProcessGroup) -> None:
    """At the end of each backward pass, since ranks may reach the parameters in different orders.

    A gradient that has accumulated is averaged again, which changes nothing.
    """
    places = [
        (module, name)
        for module in unit.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter in parameters
    ]
    hooked, reached = weakref.WeakValueDictionary[int, Tensor](), set[Tensor]()

    @torch.no_grad()
    def average() -> None:
        for module, name in places if reached else ():
            if (parameter := getattr(module, name)) in reached:
                reached.remove(parameter)
                grad = local(parameter.grad)
                dist.all_reduce(mean := (grad / group.size()).contiguous(), group=group)
                grad.copy_(mean)

    def note(parameter: Tensor) -> None:
        reached.add(parameter)
        after_backward(average)

    def hook_parameters(*_: object) -> None:
        """Before each call too, since loading and `to_empty` may replace a parameter."""
        for module, name in places:
            if (parameter := getattr(module, name)).requires_grad and id(parameter) not in hooked:
                hooked[id(parameter)] = parameter
                parameter.register_post_accumulate_grad_hook(note)

    if group.size() > 1:
        hook_parameters()
        unit.register_forward_pre_hook(torch.compiler.disable(hook_parameters))
