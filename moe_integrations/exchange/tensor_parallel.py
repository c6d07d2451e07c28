"""Tensor-parallel ranks hold the same tokens. Each sends a part, and they share the results."""

from torch import Tensor

from moe_integrations.collectives.all_to_all import all_to_all
from moe_integrations.collectives.mirrored import mirrored
from moe_integrations.exchange.placement import Placement


class TokenSplit:
    def __init__(self, placement: Placement, tokens: int) -> None:
        self._placement, self._size = placement, placement.tensor_parallel
        self._counts = [tokens // self._size + (r < tokens % self._size) for r in range(self._size)]

    def take(self, rows: Tensor) -> Tensor:
        """[T, ...] -> this rank's part. Its backward is a collective."""
        return mirrored(rows, self._own, self._all)

    def join(self, part: Tensor) -> Tensor:
        """Collective. This rank's part -> [T, ...]."""
        return mirrored(part, self._all, self._own)

    def _own(self, rows: Tensor) -> Tensor:
        return rows.split(self._counts)[self._placement.position % self._size]

    def _all(self, part: Tensor) -> Tensor:
        send, group = [len(part)] * self._size, self._placement.group("tensor")
        return all_to_all(part.repeat(self._size, 1), send, self._counts, group)
