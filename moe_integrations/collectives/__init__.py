"""Collectives. Every rank of the group must make the same calls, in the same order."""

from moe_integrations.collectives.half import HalfHookState, half_all_reduce, half_hook
from moe_integrations.collectives.one_bit import OneBitAllReduce
from moe_integrations.collectives.rooted import (
    broadcast_from_rank0,
    gather_to_rank0,
    scatter_from_rank0,
)

__all__ = [
    "HalfHookState",
    "OneBitAllReduce",
    "broadcast_from_rank0",
    "gather_to_rank0",
    "half_all_reduce",
    "half_hook",
    "scatter_from_rank0",
]
