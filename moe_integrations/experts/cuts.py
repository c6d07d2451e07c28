"""Which elements of an expert tensor a rank holds."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

Box = tuple[slice, ...]


class Part(NamedTuple):
    """Run `owner` of `owners` equal runs of experts, and slice `piece` of `slices` of each."""

    owner: int = 0
    owners: int = 1
    piece: int = 0
    slices: int = 1

    def experts(self, total: int) -> range:
        return range(self.owner * total // self.owners, (self.owner + 1) * total // self.owners)

    def slice_of(self, size: int) -> range:
        """Slices are ⌈size / slices⌉ wide, so the last ones may be short."""
        width = -(-size // self.slices)
        return range(min(self.piece * width, size), min((self.piece + 1) * width, size))


@dataclass(frozen=True)
class Cut:
    """How a tensor of the one-process `shape` is divided.

    It leads with the expert dimension, unless it belongs to one expert: (its index, of how many).
    Slices cut `sliced_dim`, within each of its `halves`.
    """

    shape: tuple[int, ...]
    sliced_dim: int | None = None
    halves: int = 1
    expert: tuple[int, int] | None = None

    def local_shape(self, part: Part) -> tuple[int, ...]:
        if self.expert is not None:
            return self.shape if self.boxes(part) else (0, *self.shape[1:])
        shape = [self.shape[0] // part.owners, *self.shape[1:]]
        if (dim := self.sliced_dim) is not None:
            shape[dim] = self.halves * len(part.slice_of(shape[dim] // self.halves))
        return tuple(shape)

    def boxes(self, part: Part) -> list[tuple[Box, Box]]:
        """The blocks that `part` holds, each as (in the full tensor, in the local one)."""
        whole = [slice(0, size) for size in self.shape]
        if self.expert is not None:
            index, total = self.expert
            return [(tuple(whole), tuple(whole))] if index in part.experts(total) else []
        full, local, experts = whole, list(whole), part.experts(self.shape[0])
        full[0], local[0] = slice(experts.start, experts.stop), slice(0, len(experts))
        if (dim := self.sliced_dim) is None:
            return [(tuple(full), tuple(local))]
        half, boxes = self.shape[dim] // self.halves, []
        mine = part.slice_of(half)
        for h in range(self.halves):
            full[dim] = slice(h * half + mine.start, h * half + mine.stop)
            local[dim] = slice(h * len(mine), (h + 1) * len(mine))
            boxes.append((tuple(full), tuple(local)))
        return boxes

    def take(self, full: Tensor, part: Part) -> Tensor:
        """A copy of what `part` holds of the full tensor."""
        local = full.new_empty(self.local_shape(part))
        for in_full, in_local in self.boxes(part):
            local[in_local] = full.detach()[in_full]
        return local

    def join(self, flat: Tensor, parts: list[Part]) -> Tensor:
        """The full tensor, from those of all `parts`, flattened one after another."""
        full, shapes = flat.new_empty(self.shape), [torch.Size(self.local_shape(p)) for p in parts]
        pieces = flat.split([shape.numel() for shape in shapes])
        for part, shape, piece in zip(parts, shapes, pieces, strict=True):
            for in_full, in_local in self.boxes(part):
                full[in_full] = piece.view(shape)[in_local]
        return full
