"""Seats at the experts, and dropping the assignments that find none."""

import torch
from torch import Tensor

from moe_integrations.ops import tokens as ops


def capacity(factor: float, k: int, tokens: Tensor, experts: int) -> Tensor:
    """⌈|factor| · k · tokens / experts⌉. Nothing is padded, so the sign has no effect."""
    # It counts in millionths, because in floating point 1.1 · 10 is above 11 and would give 12.
    millionths, divisor = max(int(min(abs(factor), experts) * 10**6 + 1e-3), 1), experts * 10**6
    return (tokens * (k * millionths) + (divisor - 1)) // divisor


def seats(ids: Tensor, experts: int, priority: Tensor | None, backend: str) -> Tensor:
    """ids [T, k] -> [T, k]: each assignment's place in its expert's queue, from 0.

    All first choices come before any second. Among equals, tokens queue by descending
    `priority [T]`, or else by position. The seat of an id of -1 means nothing.
    """
    if priority is None:
        return ops.seats(ids, experts, backend)
    queue = ops.top_k(priority[None], ids.shape[0], backend)[0]
    queued = ops.seats(ids[queue], experts, backend)
    return torch.zeros_like(queued).index_put((queue,), queued)
