"""How the ranks are arranged, as numbers, and the process groups that follow from that."""

import functools
import weakref
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup

from moe_integrations.collectives import shared_memory
from moe_integrations.collectives.groups import world_timeout

# Groups cannot be copied or pickled, so layers look them up. They go when their world goes.
_groups: "weakref.WeakKeyDictionary[Any, dict[Any, ProcessGroup]]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Placement:
    """`ranks`, ascending, are replicas × `expert_parallel` × `expert_slices`, innermost last.

    Runs of `tensor_parallel` ranks hold the same tokens. `ranks_per_node` is set if the exchange
    has two levels.
    """

    ranks: tuple[int, ...]
    rank: int
    expert_parallel: int = 1
    expert_slices: int = 1
    tensor_parallel: int = 1
    ranks_per_node: int | None = None

    @functools.cached_property
    def exchange_size(self) -> int:
        """How many ranks hold one copy of the experts between them."""
        return self.expert_parallel * self.expert_slices

    @functools.cached_property
    def replicas(self) -> int:
        return len(self.ranks) // self.exchange_size

    @functools.cached_property
    def position(self) -> int:
        return self.ranks.index(self.rank)

    def common_scale(self) -> int:
        """Undoes the experts' gradient scale for a parameter that DDP averages as well."""
        if self.tensor_parallel > 1:
            raise ValueError(
                "tensor_parallel is given, but the experts have adapters or parameters in common"
            )
        return self.exchange_size

    def members(self, kind: str) -> tuple[int, ...]:
        """The ranks of this rank's group of one kind."""
        return self._members(kind, self.position)

    def group(self, kind: str) -> ProcessGroup:
        """This rank's group of one kind. The first call for each is a collective of `ranks`.

        Each kind has a group of its own, so its collectives never queue among another's.
        """
        if not dist.is_initialized() or dist.get_rank() != self.rank:
            here = f"rank {dist.get_rank()}" if dist.is_initialized() else "a lone process"
            raise ValueError(f"This shard of the experts is rank {self.rank}'s, not that of {here}")
        known, key = (
            _groups.setdefault(dist.group.WORLD, {}),
            (kind, self.ranks, self._shapes[kind]),
        )
        if key not in known:
            known[key] = self._new_group(kind)
        return known[key]

    def adopt(self, kind: str, group: ProcessGroup) -> None:
        """Uses an existing group for one kind."""
        known = _groups.setdefault(dist.group.WORLD, {})
        known.setdefault((kind, self.ranks, self._shapes[kind]), group)

    def make_groups(self) -> None:
        """Collective. Makes the groups that a call needs, while all ranks are in step."""
        needed = {
            "all": True,
            "exchange": True,
            "slices": self.expert_slices > 1,
            "tensor": self.tensor_parallel > 1,
            "node": self.ranks_per_node,
            "rail": self.ranks_per_node,
        }
        for kind in filter(needed.get, needed):
            group = self.group(kind)
            if kind in ("exchange", "slices", "node"):
                shared_memory.connect(group)

    @functools.cached_property
    def _shapes(self) -> dict[str, tuple[int, int]]:
        """For each kind of group, the stride between its ranks, and its size."""
        node = self.ranks_per_node or self.exchange_size
        return {
            "all": (1, len(self.ranks)),
            "dense": (1, len(self.ranks)),  # For DDP.
            "exchange": (1, self.exchange_size),
            "replicas": (self.exchange_size, self.replicas),
            "slices": (1, self.expert_slices),
            "tensor": (1, self.tensor_parallel),
            "data": (self.tensor_parallel, len(self.ranks) // self.tensor_parallel),
            "node": (1, node),
            "rail": (node, self.exchange_size // node),  # The same place in every node.
        }

    def _members(self, kind: str, position: int) -> tuple[int, ...]:
        stride, size = self._shapes[kind]
        first = position - position // stride % size * stride
        return self.ranks[first : first + stride * size : stride]

    def _new_group(self, kind: str) -> ProcessGroup:
        if self.ranks[-1] >= dist.get_world_size():
            raise ValueError(
                f"This shard of the experts is one of ranks {self.ranks[0]} to {self.ranks[-1]}, "
                f"but the world has {dist.get_world_size()} ranks"
            )
        timeout = world_timeout()
        if len(self.ranks) < dist.get_world_size():
            return _group_without_the_rest(self.members(kind), timeout)
        every = sorted({self._members(kind, position) for position in range(len(self.ranks))})
        return dist.new_subgroups_by_enumeration([list(ranks) for ranks in every], timeout)[0]


def _group_without_the_rest(ranks: tuple[int, ...], timeout: timedelta | None) -> ProcessGroup:
    """Collective of `ranks` alone."""
    # In a world that is bound to devices, NCCL would split its communicator, which takes all ranks.
    world: Any = dist.group.WORLD
    device, world.bound_device_id = world.bound_device_id, None
    try:
        return dist.new_group(ranks, timeout, use_local_synchronization=True)
    finally:
        world.bound_device_id = device
