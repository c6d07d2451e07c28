"""Evens out the ranks' loads by moving experts, between two optimizer steps."""

import contextlib
import gc
import socket
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from moe_integrations.collectives.groups import failing_together, from_every_rank, require_same
from moe_integrations.experts import planner
from moe_integrations.experts.expert_map import ExpertMap
from moe_integrations.layer.base import ShardableLayer, every_sharded_layer, layers_in
from moe_integrations.parallel import moves
from moe_integrations.parallel.layout import node_size
from moe_integrations.parallel.state import model_state, parameters_of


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
    own = socket.gethostname(), given, {name: _counted(layer) for name, layer in sharded.items()}
    hosts, every_given, counted = zip(*from_every_rank(own, group), strict=True)
    require_same("loads", dict(zip(placement.ranks, every_given, strict=True)))

    slices, size = placement.expert_slices, placement.exchange_size
    node = (placement.ranks_per_node or node_size(hosts, size, slices, None) or size) // slices
    plans: dict[str, ExpertMap] = {}
    for name, layer in sharded.items():
        load = np.sum([theirs[name] for theirs in counted], 0)
        if given is not None:
            load = np.array(given.get(name, 0 * load))
        planned = planner.balanced(layer.expert_map, load, node, layer.routing_group())
        moved = int(np.not_equal(planned.owners, layer.expert_map.owners).sum())
        both = (planner.imbalance(one, load) for one in (layer.expert_map, planned))
        report[name] = Rebalanced(*both, moved, 0)  # type: ignore[call-arg]
        plans |= {name: planned} if moved else {}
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


def _counted(layer: Any) -> np.ndarray:
    """[E]: the assignments that this rank has computed."""
    load = np.zeros(layer.num_experts, np.int64)
    if layer.exchange.arrivals is not None:
        load[list(layer.shard.experts)] = layer.exchange.arrivals.diff().tolist()
    return load


def _carry_out(
    model: nn.Module, plans: dict[str, ExpertMap], optimizers: list[Any], copies: moves.Copies
) -> dict[str, int]:
    """Collective. Checks that all can move, and moves it. Returns this rank's bytes, by layer."""
    model_state(model)  # It makes FSDP2 put its shards back.
    layers: dict[str, Any] = _layers(model)
    placement = layers[next(iter(plans))].placement
    moving = {name: [layers[name]] for name in plans}
    for name, followers in _followers(layers, plans, placement.group("all")).items():
        moving[name] += followers
    with contextlib.ExitStack() as stack:
        with failing_together(placement.group("all")):
            for optimizer in optimizers:  # The 1-bit ones keep a part of their state elsewhere.
                stack.enter_context(getattr(optimizer, "_all_in_state", contextlib.nullcontext)())
            tensors = {
                layer: moves.tensors_to_move(name, layer, optimizers, copies)
                for name in plans
                for layer in moving[name]
            }
            _refuse_unknown_holders(model, layers.values(), tensors.values(), optimizers)
        kinds = [
            {what: (t.dtype, t.shape[0]) for what, t in own.items()} for own in tensors.values()
        ]
        _require_same_in_exchanges(kinds, placement)
        return {
            name: sum(moves.move(layer, tensors[layer].values(), planned) for layer in moving[name])
            for name, planned in plans.items()
        }


def _followers(layers: dict[str, Any], plans: Iterable[str], group: Any) -> dict[str, list[Any]]:
    """Collective. For each layer, its twins in other models that no optimizer trains.

    A weight average is updated slot by slot, so its experts must move too. Its results stay.
    """

    def twins(layer: Any) -> list[Any]:
        key = lambda one: (one.placement, one.exchange.layer, one.specs, one.expert_map)  # noqa: E731
        return [t for t in every_sharded_layer if t not in layers.values() and key(t) == key(layer)]

    found: dict[str, list[Any]] = {}
    if any(twins(layers[name]) for name in plans):
        gc.collect()  # Ranks collect garbage at different times.
        trained = {id(p) for optimizer in moves.live_optimizers() for p in parameters_of(optimizer)}
        for name in plans:
            idle = (t for t in twins(layers[name]) if trained.isdisjoint(map(id, t.parameters())))
            found[name] = sorted(idle, key=_origin)
    counts = from_every_rank(Counter((n, _origin(t)) for n in found for t in found[n]), group)
    for key in (on_all := [key for key in sorted(counts[0]) if all(key in c for c in counts)]):
        by_rank = dict(enumerate(theirs[key] for theirs in counts))
        require_same(f"how many copies of {key[0]!r} are alive", by_rank, "Delete the spare ones")
    return {n: [twin for twin in found[n] if (n, _origin(twin)) in on_all] for n in found}


def _origin(layer: Any) -> tuple[int, int]:
    return layer.exchange.model, layer.exchange.deep_copies


def _refuse_unknown_holders(
    model: nn.Module,
    layers: Iterable[Any],
    moving: Iterable[dict[str, Tensor]],
    optimizers: Sequence[Optimizer],
) -> None:
    """Raises if something else would take a slot for the expert that it used to hold."""
    tensors = {id(tensor): (what, tensor) for own in moving for what, tensor in own.items()}
    uses = Counter(id(t) for layer in layers for t in layer.expert_tensors().values())
    if shared := [what for key, (what, _) in tensors.items() if uses[key] > 1]:
        raise ValueError(f"{shared[0]} belongs to several layers, so it cannot move")
    shapes, known = (
        {t.shape for _, t in tensors.values() if t.ndim > 2},
        {*tensors, *map(id, model.parameters())},
    )
    for optimizer in optimizers:
        if any(id(p) not in known and p.shape in shapes for p in parameters_of(optimizer)):
            raise ValueError(
                f"{type(optimizer).__name__} trains a tensor that has the experts' shape, but is "
                "not in model. If it is a copy of them, it could not move with them"
            )
    moves.refuse_state_left_behind(tensor for _, tensor in tensors.values())


def _require_same_in_exchanges(kinds: list[dict[str, Any]], placement: Any) -> None:
    """Collective. Replicas may differ, since an optimizer may keep state on only one of them."""
    every = list(zip(placement.ranks, from_every_rank(kinds, placement.group("all")), strict=True))
    for first in range(0, len(every), placement.exchange_size):
        peers = every[first : first + placement.exchange_size]
        for index in range(len(kinds)):
            for what in sorted({what for _, theirs in peers for what in theirs[index]}):
                require_same(what, {rank: theirs[index].get(what) for rank, theirs in peers})
