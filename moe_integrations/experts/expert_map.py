"""Which rank and slot holds each expert, and so which elements of a tensor a rank holds."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

Box = tuple[slice, ...]


class Shard(NamedTuple):
    """What one rank holds: slice `piece` of `slices` of each of its `experts`, a slot for each.

    Its experts are row `owner` of the `owners` rows of an `ExpertMap`.
    """

    experts: Sequence[int]
    owner: int = 0
    owners: int = 1
    piece: int = 0
    slices: int = 1

    @property
    def marker(self) -> tuple[int, ...]:
        """The shard as files store it. The experts are left out if they follow from the row."""
        count, experts = len(self.experts), tuple(self.experts)
        in_order = experts == tuple(range(self.owner * count, (self.owner + 1) * count))
        return *self[1:], *(() if in_order else experts)

    @staticmethod
    def from_marker(marker: Sequence[int], num_experts: int) -> "Shard":
        owner, count = marker[0], num_experts // marker[1]
        return Shard(tuple(marker[4:]) or range(owner * count, (owner + 1) * count), *marker[:4])

    @property
    def is_whole(self) -> bool:
        return self.marker == (0, 1, 0, 1)

    def runs(self) -> list[tuple[slice, slice]]:
        """Each run of consecutive experts, as (those experts, their slots)."""
        grouped = itertools.groupby(enumerate(self.experts), lambda pair: pair[1] - pair[0])
        runs = [(shift, [slot for slot, _ in run]) for shift, run in grouped]
        return [(slice(s[0] + by, s[-1] + by + 1), slice(s[0], s[-1] + 1)) for by, s in runs]

    def slice_of(self, size: int) -> range:
        """Slices are ⌈size / slices⌉ wide, so the last ones may be short."""
        width = -(-size // self.slices)
        return range(min(self.piece * width, size), min((self.piece + 1) * width, size))


@dataclass(frozen=True)
class ExpertMap:
    """`table[owner][slot]` is an expert. An owner is `slices` consecutive ranks of an exchange."""

    table: tuple[Sequence[int], ...]
    slices: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "table", table := tuple(map(tuple, self.table)))
        experts, widths = sorted(itertools.chain(*table)), set(map(len, table))
        if experts != list(range(len(experts))) or len(widths) != 1:
            raise ValueError("An expert map must hold each expert once, and equally many in a row")

    @staticmethod
    def initial(num_experts: int, owners: int, slices: int) -> "ExpertMap":
        """The map that a layer gets when it is sharded: its experts in order."""
        count = num_experts // owners
        return ExpertMap(tuple(range(o * count, (o + 1) * count) for o in range(owners)), slices)

    @functools.cached_property
    def shards(self) -> list[Shard]:
        """What each rank of an exchange holds."""
        ranks = itertools.product(enumerate(self.table), range(self.slices))
        return [Shard(row, o, len(self.table), piece, self.slices) for (o, row), piece in ranks]

    @functools.cached_property
    def owners(self) -> list[int]:
        """Each expert's row of the table."""
        by_expert = {expert: owner for owner, row in enumerate(self.table) for expert in row}
        return [by_expert[expert] for expert in range(len(by_expert))]

    def locate(self, ids: Tensor, piece: int | None = None) -> Tensor:
        """Experts [T, k] -> the slots that hold them, numbered rank by rank. -1 stays -1.

        The result is [T, k] for one `piece` of each expert, and [T, k · slices] for all.
        """
        if (slots := _slots_of_experts(self, ids.device)) is None:
            return ids
        return slots[ids].flatten(1) if piece is None else slots[ids, piece]


@functools.lru_cache(1024)
def _slots_of_experts(expert_map: ExpertMap, device: torch.device) -> Tensor | None:
    """[E + 1, slices], where the last row is for -1. None if each expert is its own slot."""
    held = [expert for shard in expert_map.shards for expert in shard.experts]
    if held == list(range(len(held))):
        return None
    slots = torch.tensor(held, device="cpu").argsort(stable=True).view(-1, expert_map.slices)
    return torch.cat([slots, torch.full_like(slots[:1], -1)]).to(device, non_blocking=True)


@dataclass(frozen=True)
class ShardSpec:
    """How a tensor of the one-process `shape` is divided into shards.

    It leads with the expert dimension, unless it belongs to one `expert`: (its index, of how many).
    Slices cut `sliced_dim`, within each of its `halves`.
    """

    shape: tuple[int, ...]
    sliced_dim: int | None = None
    halves: int = 1
    expert: tuple[int, int] | None = None

    def local_shape(self, shard: Shard) -> tuple[int, ...]:
        if self.expert is not None:
            return self.shape if self.boxes(shard) else (0, *self.shape[1:])
        shape = [len(shard.experts), *self.shape[1:]]
        if (dim := self.sliced_dim) is not None:
            shape[dim] = self.halves * len(shard.slice_of(shape[dim] // self.halves))
        return tuple(shape)

    def boxes(self, shard: Shard) -> list[tuple[Box, Box]]:
        """The blocks that `shard` holds, each as (in the full tensor, in the local one)."""
        whole = tuple(slice(0, size) for size in self.shape)
        if self.expert is not None:
            return [(whole, whole)] if self.expert[0] in shard.experts else []
        by_dim = [shard.runs(), *([(part, part)] for part in whole[1:])]
        if (dim := self.sliced_dim) is not None:
            half = self.shape[dim] // self.halves
            own, width = shard.slice_of(half), len(shard.slice_of(half))
            by_dim[dim] = [
                (
                    slice(h * half + own.start, h * half + own.stop),
                    slice(h * width, (h + 1) * width),
                )
                for h in range(self.halves)
            ]
        boxes = (zip(*pairs, strict=True) for pairs in itertools.product(*by_dim))
        return [(in_full, in_local) for in_full, in_local in boxes]

    def take(self, full: Tensor, shard: Shard) -> Tensor:
        """A copy of what `shard` holds of the full tensor."""
        local = full.new_empty(self.local_shape(shard))
        for in_full, in_local in self.boxes(shard):
            local[in_local] = full[in_full]
        return local

    def slice_of_slots(self, whole: Tensor, shard: Shard) -> Tensor:
        """`take`, from a tensor that has only the experts of `shard`, but each of them whole."""
        spec = ShardSpec(tuple(whole.shape), self.sliced_dim, self.halves)
        return spec.take(whole, shard._replace(experts=range(len(whole))))

    def join(self, flat: Tensor, shards: list[Shard]) -> Tensor:
        """The full tensor, from those of all `shards`, flattened one after another."""
        full, shapes = flat.new_empty(self.shape), [torch.Size(self.local_shape(s)) for s in shards]
        pieces = flat.split([shape.numel() for shape in shapes])
        for shard, shape, piece in zip(shards, shapes, pieces, strict=True):
            for in_full, in_local in self.boxes(shard):
                full[in_full] = piece.view(shape)[in_local]
        return full
