"""Finds the layers that may be weight averages of others.

An average is updated slot by slot, so its experts must move with the original's. A layer that is
mistaken for one only gets a plan that was made for another: its results stay.
"""

import gc
from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim.swa_utils import AveragedModel

from moe_integrations.collectives.groups import from_every_rank, require_same
from moe_integrations.layer.base import every_sharded_layer, unwrapped
from moe_integrations.parallel.moves import live_optimizers
from moe_integrations.parallel.state import parameters_of


def with_averages_inside(model: nn.Module, layers: dict[str, Any]) -> list[list[str]]:
    """The names of `layers`, in sets that share a plan. An idle layer joins those it mirrors."""
    modules = dict(unwrapped(model).named_modules())
    averaged = {
        m for own in modules.values() if isinstance(own, AveragedModel) for m in own.modules()
    }
    training_began = any(layer.exchange.has_trained for layer in layers.values())

    def is_idle(layer: Any) -> bool:
        frozen = not any(tensor.requires_grad for tensor in layer.expert_tensors().values())
        return layer in averaged or (not layer.exchange.has_trained and (training_began or frozen))

    sets = {name: [name] for name in layers}
    for idle in (name for name, layer in layers.items() if is_idle(layer)):
        for name, layer in layers.items():
            alike = _shape_of(layer) == _shape_of(layers[idle]) and name not in sets[idle]
            if alike and _in_the_same_place(idle, name, modules):
                joined = sorted(sets[idle] + sets[name])
                sets |= dict.fromkeys(joined, joined)
    return [own for name, own in sets.items() if own[0] == name]


def _in_the_same_place(one: str, other: str, modules: dict[str, nn.Module]) -> bool:
    """Whether the paths go the same way down from two modules of one class, not in a list."""
    paths = one.split("."), other.split(".")
    while all(paths) and paths[0][-1] == paths[1][-1]:
        paths = paths[0][:-1], paths[1][:-1]
    tops = [modules.get(".".join(path)) for path in paths]
    kinds = {type(top).__name__.removeprefix("FSDP") for top in tops}  # FSDP2 makes a subclass.
    return len(kinds) == 1 and not all(path and path[-1].isdigit() for path in paths)


def averages_outside(layers: dict[str, Any], names: Iterable[str], group: Any) -> dict[str, Any]:
    """Collective. For each of `names`, its twins in other models that no optimizer trains."""

    def twins(layer: Any) -> list[Any]:
        key = lambda one: (one.exchange.layer, _shape_of(one))  # noqa: E731
        return [t for t in every_sharded_layer if t not in layers.values() and key(t) == key(layer)]

    found: dict[str, list[Any]] = {name: [] for name in names}
    if any(twins(layers[name]) for name in found):
        gc.collect()  # Ranks collect garbage at different times.
        trained = {id(p) for optimizer in live_optimizers() for p in parameters_of(optimizer)}
        for name in found:
            idle = (t for t in twins(layers[name]) if trained.isdisjoint(map(id, t.parameters())))
            found[name] = sorted(idle, key=_origin)
    counts = from_every_rank(Counter((n, _origin(t)) for n in found for t in found[n]), group)
    for key in (on_all := [key for key in sorted(counts[0]) if all(key in c for c in counts)]):
        by_rank = dict(enumerate(theirs[key] for theirs in counts))
        require_same(f"how many copies of {key[0]!r} are alive", by_rank, "Delete the spare ones")
    return {n: [twin for twin in found[n] if (n, _origin(twin)) in on_all] for n in found}


def _shape_of(layer: Any) -> tuple[Any, ...]:
    return layer.placement, layer.specs, layer.expert_map


def _origin(layer: Any) -> tuple[int, int]:
    return layer.exchange.model, layer.exchange.deep_copies
