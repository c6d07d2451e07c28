"""Spreads a model's experts over ranks."""

import dataclasses
import itertools
import socket
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from moe_integrations._checks import check_choice
from moe_integrations.collectives.groups import failing_together, from_every_rank, require_same
from moe_integrations.exchange.exchange import Exchange
from moe_integrations.exchange.handshake import Handshake
from moe_integrations.exchange.options import CHANGEABLE, LayoutOptions, takes_layout_options
from moe_integrations.experts.expert_map import ShardSpec
from moe_integrations.experts.quantization import quantization_of
from moe_integrations.layer.adapters import check_adapter, merge_into_shard
from moe_integrations.layer.aux_loss import BalancedLayer
from moe_integrations.layer.base import ShardableLayer, layers_in
from moe_integrations.parallel.facts import facts_of
from moe_integrations.parallel.gradients import GradientSync
from moe_integrations.parallel.guards import guard, hide_experts_from_ddp
from moe_integrations.parallel.layout import Layout, Needs, node_size
from moe_integrations.parallel.start import copy_from_rank0
from moe_integrations.parallel.tensors import require_plain_experts
from moe_integrations.parallel.watch import ExpertWatch, trust_experts
from moe_integrations.routing.balance import Sums

# Each gives the experts of another library, within a model, a `ShardableLayer`.
ADOPTERS: list[Callable[[nn.Module], None]] = []
_models = 0  # How many have been numbered.


@takes_layout_options
def shard_experts(
    model: nn.Module,
    expert_parallel: int | str = "auto",
    expert_slices: int = 1,
    *,
    mesh: DeviceMesh | None = None,
    tensor_parallel: str | None = None,
    options: dict[str, Any],
) -> Layout:
    """Collective. Leaves each rank its part of rank 0's experts, in every `MoE` of `model`.

    It keeps each Parameter object. In a layer that has this layout already, it changes only those
    of `slice_mode`, `chunks`, `exchange_dtype` and `dispatcher` that are given.

    Args:
        expert_parallel: how many ranks hold different experts. "auto" takes the largest count
            that divides and keeps the exchange within a host.
        expert_slices: how many ranks share each expert, along its hidden dimension.
        mesh: the ranks that run these layers, by default the world.
        tensor_parallel: the name of the mesh's last dimension, if its ranks hold the same tokens.
        slice_mode: "model" sends tokens to every slice, "data" gathers the slices, and "auto"
            takes whichever moves fewer bytes in each call.
        chunks: tokens travel in this many pieces, so that one moves while another is computed.
        two_level: a token crosses to each node once, and is handed on inside it.
        ranks_per_node: for `two_level`, by default found from the host names.
        exchange_dtype: tokens, results and their gradients are rounded to "bf16" on the wire, or
            to "fp8" with a scale for each row.
        dispatcher: a subclass of `Dispatcher`, to move the tokens in place of ours.
    """
    everyone = _all_ranks(mesh, tensor_parallel)
    with failing_together(everyone.group("all")):
        chosen = LayoutOptions(expert_parallel, expert_slices, **options)
        for adopt in ADOPTERS:
            adopt(model)
        layers = layers_in(model, ShardableLayer)
        specs = {name: layer.specs or _specs_of(layer) for name, layer in layers.items()}
        for name, layer in layers.items():
            require_plain_experts(layer, specs[name])
            if how := quantization_of(layer.bare_experts):
                how.check_slices(expert_slices)
            for adapter in layer.adapters:
                check_adapter(adapter, layer, name)
                merge_into_shard(adapter, layer)

    facts = {
        "the MoE layers": list(layers),
        "the layout's options": (repr(chosen), tensor_parallel),
    }
    for name, layer in layers.items():
        facts |= facts_of(name, layer, specs[name])
    hosts, model_number = _compare(everyone, facts)

    hidden_dims = [(layer.slicing() or (1, {}))[0] for layer in layers.values()]
    counts = [layer.num_experts for layer in layers.values()]
    needs = Needs(len(everyone.ranks), counts, hidden_dims, everyone.tensor_parallel)
    owners = needs.choose(expert_parallel, expert_slices, hosts)
    node = node_size(hosts, owners * expert_slices, expert_slices, chosen.ranks_per_node)
    layout = dataclasses.replace(
        everyone,
        expert_parallel=owners,
        expert_slices=expert_slices,
        ranks_per_node=node if chosen.two_level else None,
    )
    for name, layer in layers.items():
        if layer.placement not in (None, layout):
            raise ValueError(f"{name!r} is sharded as {layer.placement}; it cannot become {layout}")
    layout.make_groups()

    scale, done = GradientSync.expert_scale(layout), set[int]()
    for number, (name, layer) in enumerate(layers.items()):
        if layer.exchange is not None:
            layer.exchange.configure(layer, **{n: options[n] for n in CHANGEABLE if n in options})
            continue
        exchange = Exchange(Handshake(layout), chosen, scale, number, model_number)
        layer.connect(exchange, specs[name])
        if isinstance(layer, BalancedLayer):
            exchange.handshake.make_room(Sums.length(layer.num_experts))
        _keep_own_shard(layer, layout, done)
        if layout.exchange_size > 1:
            exchange.watch = watch = ExpertWatch()
            watch.follow_loads(layer)
            trust_experts(layer)
        guard(layer)
    hide_experts_from_ddp(model)
    return layout


def _all_ranks(mesh: DeviceMesh | None, tensor_parallel: str | None) -> Layout:
    if not dist.is_initialized():
        raise ValueError("There is no process group; call init_distributed() or torch's own first")
    if mesh is None:
        check_choice("tensor_parallel, without a mesh,", tensor_parallel, [None])
        return Layout(tuple(range(dist.get_world_size())), dist.get_rank())
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh is a {type(mesh).__name__}; it must be a DeviceMesh")
    check_choice("tensor_parallel", tensor_parallel, [None, *(mesh.mesh_dim_names or ())[-1:]])
    ranks = mesh.mesh.flatten().tolist()
    if ranks != sorted(ranks) or dist.get_rank() not in ranks:
        raise ValueError(f"mesh has the ranks {ranks}; they must ascend and hold {dist.get_rank()}")
    same_tokens = 1 if tensor_parallel is None else mesh.shape[-1]
    return Layout(tuple(ranks), dist.get_rank(), tensor_parallel=same_tokens)


def _specs_of(layer: ShardableLayer) -> dict[str, ShardSpec]:
    specs, total = {}, layer.num_experts
    for name, tensor in layer.expert_tensors().items():
        if isinstance(layer.experts, nn.ModuleList):
            specs[name] = ShardSpec(tuple(tensor.shape), expert=(int(name.split(".")[0]), total))
        elif tensor.shape[:1] == (total,) and not name.startswith("activation."):
            specs[name] = ShardSpec(tuple(tensor.shape))
        elif isinstance(tensor, nn.Parameter):
            raise ValueError(
                f"experts.{name} has shape {list(tensor.shape)}; to be sharded, every parameter of "
                f"the experts must lead with the expert dimension, {total}"
            )
    if isinstance(layer.experts, nn.ModuleList):
        every = list(layer.experts.named_parameters(remove_duplicate=False))
        owners = {(id(parameter), name.split(".")[0]) for name, parameter in every}
        if len(owners) > len({id(parameter) for _, parameter in every}):
            raise ValueError("experts share a parameter; to be sharded, each must have its own")
    if (slicing := layer.slicing()) is None:
        return specs
    how = quantization_of(layer.bare_experts)
    return how.specs_of_codes(slicing[1]) if how else slicing[1]


def _compare(everyone: Layout, facts: dict[str, Any]) -> tuple[list[str], int]:
    """Collective. Raises unless all ranks have the same facts.

    Returns their host names, and a number that none of them has given to a model.
    """
    global _models
    own = socket.gethostname(), _models, facts
    hosts, numbers, every = zip(*from_every_rank(own, everyone.group("all")), strict=True)
    for what in dict.fromkeys(itertools.chain(*every)):
        require_same(what, {r: f.get(what) for r, f in zip(everyone.ranks, every, strict=True)})
    _models = max(numbers) + 1
    return list(hosts), max(numbers)


def _keep_own_shard(layer: ShardableLayer, layout: Layout, done: set[int]) -> None:
    """`done` holds the tensors that earlier layers, which may share them, have seen to."""
    specs = {
        id(t): layer.specs[name]
        for name, t in layer.expert_tensors().items()
        if name in layer.specs
    }
    for tensor in (*layer.parameters(), *layer.buffers()):
        if id(tensor) not in done:
            done.add(id(tensor))
            copy_from_rank0(tensor, layout.group("all"))
            if id(tensor) in specs:
                _replace_data(tensor, specs[id(tensor)].take(tensor.detach(), layer.shard))


def _replace_data(tensor: Tensor, data: Tensor) -> None:
    tensor.grad = None
    # A graph that is still alive holds a gradient accumulator of the old shape. Autograd lets go
    # of that only when the dtype changes.
    tensor.data = data.new_empty(0, dtype=torch.complex64)
    tensor.data = data
