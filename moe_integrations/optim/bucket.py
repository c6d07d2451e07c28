"""An optimizer's parameters. Those that have the same replicas travel in one flat buffer."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.utils import get_total_norm

from moe_integrations.collectives.groups import from_every_rank, rank_in, require_same, size_of
from moe_integrations.collectives.one_bit import OneBitAllReduce
from moe_integrations.parallel.gradients import GradientSync
from moe_integrations.parallel.tensors import TensorShard

FLOOR = 0.1  # The least √v, as a share of its root mean square over the tensor.
IDLE = 0.01  # A tensor under this share of the model's root mean square takes the model's.


@dataclass(eq=False)
class Slot:
    """One parameter, with Adam's formulas for it."""

    parameter: Tensor
    options: dict[str, Any]  # Its parameter group.
    state: dict[str, Any]
    wire: Tensor  # Its part of a flat buffer: first the gradient, then whatever is to travel.
    unit: float = 1.0  # It travels divided by this, so that one scale fits all tensors.
    floor: float = 0.0  # The least that √v counts as.
    active: bool = True  # False while no replica has a gradient for an exact step.

    def __post_init__(self) -> None:
        if not self.state:
            moments = {name: torch.zeros_like(self.wire) for name in ("exp_avg", "exp_avg_sq")}
            self.state.update(step=0, variance_step=0, **moments)

    def advance_momentum(self) -> None:
        """m ← β₁m + (1 - β₁)g, where g is on the wire."""
        self.state["exp_avg"].lerp_(self.wire, 1 - self.options["betas"][0])
        self.state["step"] += 1

    def advance_variance(self) -> None:
        """v ← β₂v + (1 - β₂)g², where g is on the wire."""
        beta = self.options["betas"][1]
        self.state["exp_avg_sq"].mul_(beta).addcmul_(self.wire, self.wire, value=1 - beta)
        self.state["variance_step"] += 1

    def momentum_correction(self) -> float:
        return self._correction(self.options["betas"][0], self.state["step"])

    def variance(self) -> Tensor:
        """v̂, as a new tensor."""
        correction = self._correction(self.options["betas"][1], self.state["variance_step"])
        return self.state["exp_avg_sq"] * correction

    def _correction(self, beta: float, steps: int) -> float:
        return 1 / (1 - beta**steps) if self.options["bias_correction"] and steps else 1.0

    def denominator(self, variance: Tensor | None = None) -> Tensor:
        """d = max(√v̂, floor) + eps. It is written over `variance`, if that is given."""
        v, eps = self.variance() if variance is None else variance, self.options["eps"]
        if self.floor:
            v.clamp_(min=self.floor**2)
        return v.add_(eps).sqrt_() if self.options["eps_inside_sqrt"] else v.sqrt_().add_(eps)

    @property
    def lr(self) -> float:
        """0 for a parameter that has been frozen since the first step."""
        return float(self.options["lr"]) if self.parameter.requires_grad else 0.0

    def decay(self, weights: Tensor) -> None:
        if self.options["weight_decay"]:
            weights.mul_(1 - self.lr * self.options["weight_decay"])

    def descend(self) -> None:
        """AdamW's move: p ← p - lr · (m̂ / d + λp)."""
        self.decay(self.parameter)
        rate = self.lr * self.momentum_correction()
        self.parameter.addcdiv_(self.state["exp_avg"], self.denominator(), value=-rate)


class Replicas(NamedTuple):
    """The ranks that hold copies of a parameter, and this one's place among them."""

    group: ProcessGroup | None
    rank: int
    size: int

    @classmethod
    def of(cls, group: ProcessGroup | None) -> "Replicas":
        return cls(group, rank_in(group), size_of(group))


ALONE = Replicas(None, 0, 1)


def replicas_of(how: TensorShard | None, ranks: Replicas) -> Replicas:
    """Those of `ranks` that hold copies of a weight. `how` is None for a dense one."""
    if how is None or how.placement.exchange_size == 1:
        return ranks
    return Replicas.of(how.placement.group("replicas")) if how.placement.replicas > 1 else ALONE


class Kind(NamedTuple):
    """What the parameters of a bucket share."""

    replicas: Replicas
    in_ddp: bool
    device: torch.device
    dtype: torch.dtype


class Bucket:
    """Methods that average or broadcast are collectives of the replicas."""

    def __init__(self, kind: Kind, members: Sequence[tuple[Tensor, Any, Any]]) -> None:
        """Each member is a parameter, its group and its state."""
        self.replicas, self.in_ddp = kind.replicas, kind.in_ddp
        self._shapes = [parameter.shape for parameter, *_ in members]
        numel = sum(shape.numel() for shape in self._shapes)
        self._buffer = torch.zeros(numel + len(members), dtype=kind.dtype, device=kind.device)
        self.flat, self._has_gradient = self._buffer.split([numel, len(members)])
        wires = zip(members, self.split(self.flat), strict=True)
        self.slots = [Slot(*member, wire) for member, wire in wires]
        self._reducer: OneBitAllReduce | None = None
        self._owed: Tensor | None = None  # The error that a lone replica has from a checkpoint.

    def split(self, flat: Tensor) -> list[Tensor]:
        """Views of a flat tensor, in the shapes of the parameters."""
        parts = flat.split([shape.numel() for shape in self._shapes])
        return [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def broadcast_weights(self) -> None:
        if self.replicas.size > 1:
            for slot in self.slots:
                slot.wire.copy_(slot.parameter)
            dist.broadcast(self._buffer, group=self.replicas.group, group_src=0)
            for slot in self.slots:
                slot.parameter.copy_(slot.wire)

    def load_gradients(self, loss_scale: Tensor | None) -> None:
        """Puts this rank's gradients on the wire, with zeros for those that it lacks."""
        for slot in self.slots:
            if (grad := slot.parameter.grad) is None:
                slot.wire.zero_()
            else:
                slot.wire.copy_(grad)
            slot.active = True
        if loss_scale is not None:
            self.flat.div_(loss_scale.to(self.flat.device))

    def average_exactly(self, done_by_ddp: bool) -> None:
        """Also finds the parameters for which no replica has a gradient."""
        present = [slot.parameter.grad is not None for slot in self.slots]
        if self.replicas.size > 1 and not (done_by_ddp and self.in_ddp):
            self._has_gradient.copy_(torch.tensor(present))
            dist.all_reduce(self._buffer.div_(self.replicas.size), group=self.replicas.group)
            present = self._has_gradient.bool().tolist()
        for slot, active in zip(self.slots, present, strict=True):
            slot.active = active

    def active_slots(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.active]

    def advance_moments(self) -> None:
        for slot in self.active_slots():
            slot.advance_momentum()
            slot.advance_variance()

    def average_momentum(self) -> None:
        """Turns the gradient g on the wire into the replicas' mean of β₁m + (1 - β₁)g, in 1 bit."""
        for slot in self.slots:
            slot.wire.lerp_(slot.state["exp_avg"], slot.options["betas"][0])
            slot.state["step"] += 1
        self.average_in_one_bit()

    def average_in_one_bit(self) -> None:
        if self.replicas.size == 1 and self._owed is None:
            return
        for slot in self.slots:
            slot.wire.div_(slot.unit)
        if self._owed is None:
            self._reducer = self._reducer or OneBitAllReduce(len(self.flat), self.replicas.group)
            self._reducer(self.flat, out=self.flat)
        else:
            self.flat += self._owed
            self._owed = None
        for slot in self.slots:
            slot.wire.mul_(slot.unit)

    def errors(self) -> tuple[Tensor, Tensor] | None:
        """Copies of this rank's worker and server errors, both like `flat`, if it has any."""
        if self._reducer is None:
            owed = self._owed
            return None if owed is None else (owed.clone(), torch.zeros_like(owed))
        worker = self._reducer.worker_error.clone()
        server = torch.zeros_like(worker)
        server[self._reducer.chunk] = self._reducer.server_error
        return worker, server

    def set_errors(self, worker: Tensor, server: Tensor) -> None:
        """Any server error outside this rank's chunk becomes worker error."""
        if self.replicas.size == 1:
            self._owed = (worker + server).to(self.flat.device)
            return
        self._reducer = reducer = OneBitAllReduce(len(self.flat), self.replicas.group)
        reducer.server_error.copy_(server[reducer.chunk])
        reducer.worker_error.copy_(worker + self.replicas.size * server)
        reducer.worker_error[reducer.chunk] = worker[reducer.chunk]

    def forget_errors(self) -> None:
        self._reducer = self._owed = None


class Spread:
    """All buckets of an optimizer. Every method but `forget_variance` is a collective of `ranks`.

    A parameter with fewer replicas than there are `ranks` is one shard of a larger tensor.
    """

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
