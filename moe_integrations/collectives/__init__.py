"""Collectives. Every rank of the group must make the same calls, in the same order."""

from moe_integrations.collectives.rooted import (
    broadcast_from_rank0,
    gather_to_rank0,
    scatter_from_rank0,
)

__all__ = ["broadcast_from_rank0", "gather_to_rank0", "scatter_from_rank0"]
