"""Tensor-parallel ranks hold the same tokens. Each sends a part, and they share the results."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moe_integrations.collectives.all_to_all import all_to_all
from moe_integrations.exchange.placement import Placement


class TokenSplit:
    def __init__(self, placement: Placement, tokens: int) -> None:
        self._placement, self._size = placement, placement.tensor_parallel
        self._counts = [tokens // self._size + (r < tokens % self._size) for r in range(self._size)]

    def take(self, rows: Tensor) -> Tensor:
        """[T, ...] -> this rank's part. Its backward is a collective."""
        return rows if self._size == 1 else _Mirrored.apply(rows, self._own, self._all)

    def join(self, part: Tensor) -> Tensor:
        """Collective. This rank's part -> [T, ...]."""
        return part if self._size == 1 else _Mirrored.apply(part, self._all, self._own)

    def _own(self, rows: Tensor) -> Tensor:
        return rows.split(self._counts)[self._placement.position % self._size]

    def _all(self, part: Tensor) -> Tensor:
        send, group = [len(part)] * self._size, self._placement.group("tensor")
        return all_to_all(part.repeat(self._size, 1), send, self._counts, group)


class _Mirrored(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, there: Callable[..., Tensor], back: Callable[..., Tensor]
    ) -> Tensor:
        ctx.back = back
        return there(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(grad), None, None
