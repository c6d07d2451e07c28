"""A layout: how many ranks hold different experts, slices of one, and copies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from moe_integrations.exchange.placement import Placement
from moe_integrations.parallel import fsdp, guards, watch
from moe_integrations.parallel.gradients import GradientSync


@dataclass(frozen=True)
class Layout(Placement):
    """What `shard_experts` chose: `replicas` × `expert_parallel` × `expert_slices` ranks.

    Every method is a collective.
    """

    def data_mesh(self, device_type: str) -> DeviceMesh:
        """The ranks that hold different tokens, over which dense gradients are averaged."""
        return DeviceMesh.from_group(self.group("data"), device_type, mesh_dim_names=("data",))

    def replica_mesh(self, device_type: str) -> DeviceMesh:
        """The ranks that hold this rank's experts, over which their gradients are averaged."""
        group = self.group("replicas")
        return DeviceMesh.from_group(group, device_type, mesh_dim_names=("expert_replicas",))

    def sync_replicas(self, ddp: DistributedDataParallel) -> None:
        """Makes the replicas of the experts average their gradients whenever `ddp` does."""
        GradientSync(ddp, self).average_replicas_with(ddp)
        watch.watch_copies(ddp)
        guards.refuse_uneven_join(ddp)

    def fully_shard_experts(self, model: nn.Module, **options: Any) -> None:
        """FSDP2 for the experts, over their replicas. Call it before `fully_shard(model)`."""
        fsdp.shard_over_replicas(model, self.replica_mesh, options)


@dataclass(frozen=True)
class Needs:
    """What a layout has to divide."""

    ranks: int
    expert_counts: Sequence[int]
    hidden_dims: Sequence[int]  # 1 for experts that cannot be sliced.
    tensor_parallel: int

    def choose(self, expert_parallel: int | str, slices: int, hosts: Sequence[str]) -> int:
        """Checks `expert_parallel`, or picks the largest that keeps an exchange within a host."""
        fitting = [count for count, s in self._layouts() if s == slices]
        if expert_parallel == "auto" and fitting:
            local = (n for n in fitting if _within_hosts(hosts, n * slices))
            return max(local, default=fitting[0]) if self.expert_counts else fitting[0]
        if isinstance(expert_parallel, int) and expert_parallel in fitting:
            return expert_parallel
        rule = f", in multiples of the {self.tensor_parallel} tensor-parallel ranks"
        raise ValueError(
            f"expert_parallel={expert_parallel!r} with expert_slices={slices} does not divide "
            f"{self.ranks} ranks{rule if self.tensor_parallel > 1 else ''}, "
            f"{sorted(set(self.expert_counts))} experts and hidden sizes "
            f"{sorted(set(self.hidden_dims))} (1 for your own experts, which cannot be sliced). "
            f"(expert_parallel, expert_slices) may be {self._layouts()[:32] or 'nothing here'}"
        )

    def _layouts(self) -> list[tuple[int, int]]:
        return [
            (count, slices)
            for slices in _divisors(math.gcd(self.ranks, *self.hidden_dims))
            for count in _divisors(math.gcd(self.ranks // slices, *self.expert_counts))
            if count * slices % self.tensor_parallel == 0
        ]


def node_size(
    hosts: Sequence[str], exchange_size: int, slices: int, given: int | None
) -> int | None:
    """The ranks in a node of a two-level exchange, or None if one level does the same."""
    if given is None:
        sizes = [n for n in _divisors(exchange_size) if n % slices == 0 and _within_hosts(hosts, n)]
        given = max(sizes, default=exchange_size)
    elif given < exchange_size and (exchange_size % given or given % slices):
        raise ValueError(
            f"ranks_per_node is {given}; it must divide the {exchange_size} ranks of an exchange "
            f"and be a multiple of expert_slices={slices}"
        )
    return given if 1 < given < exchange_size else None


def _divisors(n: int) -> list[int]:
    return [d for d in range(1, n + 1) if n % d == 0]


def _within_hosts(hosts: Sequence[str], run: int) -> bool:
    return all(host == hosts[position - position % run] for position, host in enumerate(hosts))
