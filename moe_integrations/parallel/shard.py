"""Spreads a model's experts over ranks."""

import dataclasses
import functools
import itertools
import socket
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from moe_integrations._checks import check_choice, check_dtype, check_int
from moe_integrations.collectives.groups import failing_together, from_every_rank, require_same
from moe_integrations.collectives.wire import WIRE_DTYPES
from moe_integrations.exchange.local import Transport
from moe_integrations.exchange.sharded import ShardedExchange
from moe_integrations.experts.cuts import Cut
from moe_integrations.layer.base import ShardableLayer, layers_in
from moe_integrations.parallel.facts import facts_of
from moe_integrations.parallel.gradients import GradientSync
from moe_integrations.parallel.layout import Layout, Needs, node_size
from moe_integrations.parallel.start import copy_from_rank0
from moe_integrations.parallel.tensors import require_plain_experts
from moe_integrations.parallel.watch import ExpertWatch, trust_experts
from moe_integrations.parallel.wrappers import guard, hide_experts_from_ddp

# Each gives the experts of another library, within a model, a `ShardableLayer`.
ADOPTERS: list[Callable[[nn.Module], None]] = []
# Those that a layer may change once it is sharded, and their fields in `Transport`.
TRANSPORT_OPTIONS = {"chunks": "chunks", "slice_mode": "slice_mode", "exchange_dtype": "dtype"}
_models = 0  # How many have been numbered.

Arguments = ParamSpec("Arguments")


def _changing_what_is_given(shard: Callable[Arguments, Layout]) -> Callable[Arguments, Layout]:
    """An option that is left out stays as it is. `shard` could not tell it from its default."""

    @functools.wraps(shard)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Layout:
        layout = shard(*args, **kwargs)
        given: Any = {TRANSPORT_OPTIONS[n]: v for n, v in kwargs.items() if n in TRANSPORT_OPTIONS}
        if "dtype" in given:
            given["dtype"] = _wire_dtype(given["dtype"])
        model: Any = args[0] if args else kwargs["model"]
        for layer in layers_in(model, ShardableLayer).values():
            exchange: Any = layer.exchange
            exchange.transport = exchange.transport._replace(**given)
        return layout

    return call


def _wire_dtype(value: torch.dtype | str | None) -> str | None:
    return None if value is None else check_dtype("exchange_dtype", value, WIRE_DTYPES)


@_changing_what_is_given
def shard_experts(
    model: nn.Module,
    expert_parallel: int | str = "auto",
    expert_slices: int = 1,
    *,
    mesh: DeviceMesh | None = None,
    tensor_parallel: str | None = None,
    slice_mode: str = "auto",
    chunks: int = 1,
    two_level: bool = False,
    ranks_per_node: int | None = None,
    exchange_dtype: torch.dtype | str | None = None,
) -> Layout:
    """Collective. Leaves each rank its part of rank 0's experts, in every `MoE` of `model`.

    It keeps each Parameter object. In a layer that has this layout already, it changes only those
    of `slice_mode`, `chunks` and `exchange_dtype` that are given.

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
    """
    everyone = _all_ranks(mesh, tensor_parallel)
    with failing_together(everyone.group("all")):
        if expert_parallel != "auto":
            check_int("expert_parallel", expert_parallel)
        check_int("expert_slices", expert_slices)
        transport = Transport(chunks, slice_mode, _wire_dtype(exchange_dtype)).check()
        if ranks_per_node is not None:
            check_int("ranks_per_node", ranks_per_node)
            check_choice("two_level, when ranks_per_node is given,", two_level, [True])
        for adopt in ADOPTERS:
            adopt(model)
        layers = layers_in(model, ShardableLayer)
        cuts = {name: layer.cuts or _cuts_of(layer) for name, layer in layers.items()}
        for name, layer in layers.items():
            require_plain_experts(layer, cuts[name])

    options = (
        expert_parallel,
        expert_slices,
        tensor_parallel,
        transport,
        two_level,
        ranks_per_node,
    )
    facts = {"the MoE layers": list(layers), "the layout's options": options}
    for name, layer in layers.items():
        facts |= facts_of(name, layer, cuts[name])
    hosts, model_number = _compare(everyone, facts)

    hidden_dims = [(layer.slicing() or (1, {}))[0] for layer in layers.values()]
    counts = [layer.num_experts for layer in layers.values()]
    needs = Needs(len(everyone.ranks), counts, hidden_dims, everyone.tensor_parallel)
    owners = needs.choose(expert_parallel, expert_slices, hosts)
    node = node_size(hosts, owners * expert_slices, expert_slices, ranks_per_node)
    layout = dataclasses.replace(
        everyone,
        expert_parallel=owners,
        expert_slices=expert_slices,
        ranks_per_node=node if two_level else None,
    )
    for name, layer in layers.items():
        if layer.placement not in (None, layout):
            raise ValueError(f"{name!r} is sharded as {layer.placement}; it cannot become {layout}")
    layout.make_groups()

    scale, done = GradientSync.expert_scale(layout), set[int]()
    for number, (name, layer) in enumerate(layers.items()):
        if layer.placement is None:
            exchange = ShardedExchange(layout, number, scale, transport, layer.backend)
            exchange.model = model_number
            layer.connect(exchange, cuts[name])
            _keep_own_part(layer, layout, done)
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


def _cuts_of(layer: ShardableLayer) -> dict[str, Cut]:
    cuts, total = {}, layer.num_experts
    for name, tensor in layer.expert_tensors().items():
        if isinstance(layer.experts, nn.ModuleList):
            cuts[name] = Cut(tuple(tensor.shape), expert=(int(name.split(".")[0]), total))
        elif tensor.shape[:1] == (total,) and not name.startswith("activation."):
            cuts[name] = Cut(tuple(tensor.shape))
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
    slicing = layer.slicing()
    return cuts if slicing is None else slicing[1]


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


def _keep_own_part(layer: ShardableLayer, layout: Layout, done: set[int]) -> None:
    """`done` holds the tensors that earlier layers, which may share them, have seen to."""
    cuts = {
        id(t): layer.cuts[name] for name, t in layer.expert_tensors().items() if name in layer.cuts
    }
    for tensor in (*layer.parameters(), *layer.buffers()):
        if id(tensor) not in done:
            done.add(id(tensor))
            copy_from_rank0(tensor, layout.group("all"))
            if id(tensor) in cuts:
                _replace_data(tensor, cuts[id(tensor)].take(tensor, layer.part))


def _replace_data(tensor: Tensor, data: Tensor) -> None:
    tensor.grad = None
    # A graph that is still alive holds a gradient accumulator of the old shape. Autograd lets go
    # of that only when the dtype changes.
    tensor.data = data.new_empty(0, dtype=torch.complex64)
    tensor.data = data
