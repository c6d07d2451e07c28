"""Evens out the ranks' loads by moving experts, between two optimizer steps."""

import contextlib
import socket
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from moe_integrations.collectives.groups import failing_together, from_every_rank, require_same
from moe_integrations.experts.expert_map import ExpertMap
from moe_integrations.layer.base import ShardableLayer, layers_in
from moe_integrations.parallel import moves
from moe_integrations.parallel.averages import averages_outside, with_averages_inside
from moe_integrations.parallel.layout import node_size
from moe_integrations.parallel.state import model_state


class Rebalanced(NamedTuple):
    """What `rebalance_experts` did to one layer."""

    before: float  # The busiest rank's load over the mean load.
    after: float  # The same, had the experts been where they are now.
    experts_moved: int  # How many have changed their rank.
    bytes_moved: int  # By all ranks together, optimizer state included.


def expert_ranks(model: nn.Module) -> dict[str, Tensor]:
    """For each layer, int64 [E]: which of the `expert_parallel` ranks holds each expert."""
    return {
        name: torch.tensor(
            layer.expert_map.owners if layer.placement else [0] * layer.num_experts, device="cpu"
        )
        for name, layer in _layers(model).items()
    }


def rebalance_experts(
    model: nn.Module,
    optimizers: Optimizer | Iterable[Optimizer] = (),
    *,
    loads: Mapping[str, Any] | None = None,
) -> dict[str, Rebalanced]:
    """Collective. Moves a few experts from busy ranks to idle ones. No result changes.

    Call it between optimizer steps. Weights, gradients and optimizer state move in place. If
    something cannot move, it raises on all ranks before anything has.

    Args:
        optimizers: one or several: all that have state for the experts.
        loads: by layer name, [E], the same on every rank. Other layers stay as they are. By default
            the assignments that each expert has had since the last call.
    """
    return rebalance(model, optimizers, loads, {})


def rebalance(
    model: nn.Module, optimizers: Any, loads: Mapping[str, Any] | None, copies: moves.Copies
) -> dict[str, Rebalanced]:
    """`rebalance_experts`, for a trainer that keeps `copies` of the parameters."""
    from moe_integrations.experts import planner  # The layer itself needs no numpy.

    layers: dict[str, Any] = _layers(model)
    sharded = {name: layer for name, layer in layers.items() if layer.placement is not None}
    placements = {layer.placement for layer in sharded.values()}
    if len(placements) > 1:
        raise ValueError("The layers have different layouts; rebalance one after the other")
    report = dict.fromkeys(layers, Rebalanced(1.0, 1.0, 0, 0))
    if not placements:
        _checked_loads(loads or {}, layers)
        return report
    (placement,) = placements
    group = placement.group("all")
    with failing_together(group):
        optimizers = [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)
        if wrong := [one for one in optimizers if not isinstance(one, Optimizer)]:
            raise TypeError(
                f"optimizers holds a {type(wrong[0]).__name__}; it must hold optimizers"
            )
        given = None if loads is None else _checked_loads(loads, layers)
        for name in sharded if given is None else given:
            moves.refuse_listed_experts(name, layers[name])
    own = socket.gethostname(), given, {name: _counted(layer) for name, layer in sharded.items()}
    hosts, every_given, counted = zip(*from_every_rank(own, group), strict=True)
    require_same("loads", dict(zip(placement.ranks, every_given, strict=True)))

    slices, size = placement.expert_slices, placement.exchange_size
    node = (placement.ranks_per_node or node_size(hosts, size, slices, None) or size) // slices
    plans: dict[str, ExpertMap] = {}
    sources: Any = counted if given is None else [given]
    for names in with_averages_inside(model, sharded):
        first = sharded[names[0]]
        parts = [own.get(name, [0] * first.num_experts) for own in sources for name in names]
        load = torch.tensor(parts, dtype=torch.float64, device="cpu").sum(0).numpy()
        planned = planner.balanced(first.expert_map, load, node, first.routing_group())
        moved = sum(a != b for a, b in zip(planned.owners, first.expert_map.owners, strict=True))
        before, after = (planner.imbalance(one, load) for one in (first.expert_map, planned))
        report |= dict.fromkeys(names, Rebalanced(before, after, moved, 0))
        plans |= dict.fromkeys(names, planned) if moved else {}
    sent = from_every_rank(_carry_out(model, plans, optimizers, copies) if plans else {}, group)
    for layer in sharded.values():
        layer.exchange.arrivals = None
    return report | {n: report[n]._replace(bytes_moved=sum(s[n] for s in sent)) for n in plans}


def _layers(model: nn.Module) -> dict[str, ShardableLayer]:
    named = layers_in(model, ShardableLayer).items()
    return {name.removesuffix(layer.name_suffix): layer for name, layer in named}


def _checked_loads(loads: Mapping[str, Any], layers: dict[str, Any]) -> dict[str, list[float]]:
    if not isinstance(loads, Mapping):
        raise TypeError(f"loads is a {type(loads).__name__}; it must be a dict, by layer name")
    checked = {}
    for name, load in loads.items():
        if name not in layers:
            raise ValueError(f"loads names {name!r}; the model's MoE layers are {list(layers)}")
        load, experts = torch.as_tensor(load).detach().cpu().double(), layers[name].num_experts
        if load.shape != (experts,) or not (load.isfinite() & (load >= 0)).all():
            raise ValueError(f"loads[{name!r}] must be {experts} finite numbers, none below 0")
        checked[name] = load.tolist()
    return checked


def _counted(layer: Any) -> list[int]:
    """[E]: the assignments that this rank has computed."""
    if layer.exchange.arrivals is None:
        return [0] * layer.num_experts
    own = dict(zip(layer.shard.experts, layer.exchange.arrivals.diff().tolist(), strict=True))
    return [own.get(expert, 0) for expert in range(layer.num_experts)]


def _carry_out(
    model: nn.Module, plans: dict[str, ExpertMap], optimizers: list[Any], copies: moves.Copies
) -> dict[str, int]:
    """Collective. Checks that all can move, and moves it. Returns this rank's bytes, by layer."""
    model_state(model)  # It makes FSDP2 put its shards back.
    layers: dict[str, Any] = _layers(model)
    placement = layers[next(iter(plans))].placement
    averages = averages_outside(layers, plans, placement.group("all"))
    moving = {name: [layers[name], *averages[name]] for name in plans}
    for module in (m for own in averages.values() for twin in own for m in twin.experts.modules()):
        getattr(module, "reshard", lambda: None)()
    with contextlib.ExitStack() as stack:
        with failing_together(placement.group("all")):
            for optimizer in optimizers:  # The 1-bit ones keep a part of their state elsewhere.
                stack.enter_context(getattr(optimizer, "_all_in_state", contextlib.nullcontext)())
            tensors = {
                name: {
                    f"{what}{f' in copy {number}' * bool(number)}": tensor
                    for number, layer in enumerate(own)
                    for what, tensor in moves.tensors_to_move(
                        name, layer, optimizers, copies
                    ).items()
                }
                for name, own in moving.items()
            }
            moves.refuse_shared_memory(moving, tensors)
            moves.refuse_unknown_copies(model, tensors.values(), optimizers, copies)
            moves.refuse_state_left_behind(t for own in tensors.values() for t in own.values())
        kinds = [{what: (t.dtype, len(t)) for what, t in own.items()} for own in tensors.values()]
        _require_same_in_exchanges(kinds, placement)
        return {n: moves.move(moving[n], tensors[n].values(), plan) for n, plan in plans.items()}


def _require_same_in_exchanges(kinds: list[dict[str, Any]], placement: Any) -> None:
    """Collective. Replicas may differ, since an optimizer may keep state on only one of them."""
    every = list(zip(placement.ranks, from_every_rank(kinds, placement.group("all")), strict=True))
    for first in range(0, len(every), placement.exchange_size):
        peers = every[first : first + placement.exchange_size]
        for index in range(len(kinds)):
            for what in sorted({what for _, theirs in peers for what in theirs[index]}):
                require_same(what, {rank: theirs[index].get(what) for rank, theirs in peers})
