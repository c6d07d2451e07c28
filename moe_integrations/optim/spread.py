"""An optimizer's parameters, spread over the ranks. All methods but the last are collectives."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import get_total_norm

from moe_integrations.collectives.groups import from_every_rank, require_same
from moe_integrations.optim.bucket import Bucket, Replicas
from moe_integrations.parallel.gradients import GradientSync

FLOOR = 0.1  # Of a tensor's root mean square √v.
IDLE = 0.01  # A tensor under this share of the model's root mean square takes the model's.


class Spread:
    """A parameter with fewer replicas than there are `ranks` is one shard of a larger tensor."""

    def __init__(self, buckets: list[Bucket], ranks: Replicas) -> None:
        self.buckets, self.ranks = buckets, ranks
        self.slots = [slot for bucket in buckets for slot in bucket.slots]
        replicas = [bucket.replicas for bucket in buckets for _ in bucket.slots]
        self.shards = [i for i, own in enumerate(replicas) if own.size < ranks.size]
        self._copies = [i for i in self.shards if replicas[i].rank > 0]
        self._device = buckets[0].flat.device
        self._variance_is_measured = False

    def require_agreement(self, schedule: dict[str, Any]) -> None:
        sizes = [len(bucket.slots) for bucket in self.buckets]
        _compare("the optimizer", schedule | {"tensors in each buffer": sizes}, self.ranks)
        for bucket in self.buckets:
            shapes = repr([slot.wire.shape for slot in bucket.slots]).encode()
            summary = f"{len(bucket.flat)} elements ({hashlib.sha256(shapes).hexdigest()[:8]})"
            _compare("the shapes of the optimizer's parameters", summary, bucket.replicas)

    def gradient_norm(self, overflow: bool) -> tuple[float, int]:
        """The norm of what is on the wire, and how many ranks gave True for `overflow`.

        Where replicas differ, it is the root mean square of their norms.
        """
        norms = [
            (get_total_norm([slot.wire for slot in b.slots]).to(self._device), b.replicas.size)
            for b in self.buckets
        ]
        totals = GradientSync.mean_square(norms, self.ranks.group, self.ranks.size, overflow)
        total, overflows = totals.tolist()
        return math.sqrt(total), int(overflows)

    def whole(self, rows: Sequence[Sequence[Tensor]], op: Any = dist.ReduceOp.SUM) -> list[Any]:
        """A row of numbers >= 0 for each slot -> the same as floats, reduced over the shards."""
        table = torch.stack([torch.stack(list(row)).to(self._device) for row in rows])
        if self.shards:
            table[self._copies] = 0
            dist.all_reduce(shards := table[self.shards], op, self.ranks.group)
            table[self.shards] = shards
        return table.tolist()

    def measure_variance(self) -> None:
        """Gives each slot its unit and its floor, from the root mean square of its √v.

        Signs bring noise to every element, and one that has had no gradient would divide that
        noise, or its first real gradient, by eps.
        """
        if self._variance_is_measured:
            return
        self._variance_is_measured = True
        rows = [(s.variance().sum(), s.wire.new_full((), s.wire.numel())) for s in self.slots]
        totals = self.whole(rows)
        total, numel = map(sum, zip(*totals, strict=True))
        of_model = math.sqrt(total / numel) if total else 1.0
        for slot, (total, numel) in zip(self.slots, totals, strict=True):
            own = math.sqrt(total / max(numel, 1))
            size = own if own >= IDLE * of_model else of_model
            slot.unit, slot.floor = size / of_model, FLOOR * size

    def forget_variance(self) -> None:
        """Before an exact step, which changes v. It takes the floors away."""
        self._variance_is_measured = False
        for slot in self.slots:
            slot.floor = 0.0


def _compare(what: str, value: object, ranks: Replicas) -> None:
    if ranks.size > 1:
        require_same(what, dict(enumerate(from_every_rank(value, ranks.group))))
