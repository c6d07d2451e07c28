"""What the ranks of an exchange agree on before any token or gradient moves.

Each rank sends every peer a header: which call it is making, how many rows will follow, and its
routing statistics. A header's size does not depend on the call, so ranks that disagree still
understand each other, and all raise. Reading it is a forward pass's one wait for the device.
"""

import contextlib
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from moe_backends._torch import after_backward, assert_on_device, will_run_in_backward
from moe_backends.checks import check_range
from moe_integrations.collectives.all_to_all import start_all_to_all, start_duplex
from moe_integrations.collectives.compression import EXCHANGE_DTYPES
from moe_integrations.collectives.groups import from_every_rank, require_same
from moe_integrations.collectives.shared_memory import links_of
from moe_integrations.exchange.dispatcher import NODE_TOKENS, RELAYED_TOKENS
from moe_integrations.exchange.options import MAX_CHUNKS, SLICE_MODES
from moe_integrations.exchange.placement import Placement

DTYPES = (None, torch.float32, torch.bfloat16, torch.float16, torch.float64)
COMPRESSIONS = (None, *EXCHANGE_DTYPES)
GRAD_MODES = ("off", "on", "left to a reentrant checkpoint")
REENTRANT = 2


class Status(IntEnum):
    CALLING = 0
    DONE = 1  # The rank serves its experts, and has no calls left to make.
    FAILED = 2
    BACKWARD = 3


class Call(NamedTuple):
    """One rank's call, as integers. The fields before `tokens` must be the same on all ranks."""

    status: int
    inside_serve_experts: int = 0
    model: int = 0
    deep_copies: int = 0
    layer: int = 0
    adapters: int = 0
    num_experts: int = 0
    expert_map: int = 0  # Its hash.
    model_dim: int = 0
    top_k: int = 0
    dtype: int = 0
    autocast: int = 0
    gradients: int = 0
    chunks: int = 0
    slice_mode: int = 0
    exchange_dtype: int = 0
    tokens: int = 0
    expert_bytes: int = 0
    x_needs_grad: int = 0
    weights_need_grad: int = 0
    experts_need_grad: int = 0
    serial: int = 0  # Backward knows the call by the first rank's.
    rows: int = 0  # How many the rank sends, if the experts are sliced. The device fills it in.


class Agreement(NamedTuple):
    """Each peer's call, and the counts [peer, chunk, column] in both directions, on the CPU."""

    calls: list[Call]
    sent: Tensor
    received: Tensor
    totals: Callable[[], Tensor] | None  # Gives the sum of all ranks' statistics.


_FIELDS, _AGREED = len(Call._fields), Call._fields.index("tokens")
_NAMED = {
    "dtype": DTYPES,
    "autocast": DTYPES,
    "gradients": GRAD_MODES,
    "slice_mode": SLICE_MODES,
    "exchange_dtype": COMPRESSIONS,
}
_SAME_LAYERS = (
    "Every rank must call the same layers in the same order. Give a layer that a rank does not "
    "need a batch of no tokens, or generate inside serve_experts"
)
_ADVICE = dict.fromkeys(["model", "deep_copies", "layer"], _SAME_LAYERS)
_SAME_ORDER = "Every rank must run the same backward passes, in the same order"


@dataclass
class _Threads:
    """Forward passes take the lock. A backward pass cannot hold it, so it is only noted."""

    lock: Any = field(default_factory=threading.RLock)
    # Autograd holds each key as a callback until the pass ends or fails. The value is its thread.
    in_backward: Any = field(default_factory=weakref.WeakKeyDictionary)


_threads: dict[tuple[int, ...], _Threads] = {}  # Layers on the same ranks share process groups.
# How many statistics the headers of a process group have room for.
_room: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
_awaiting_backward: dict[Placement, "weakref.WeakSet[Any]"] = defaultdict(weakref.WeakSet)


class Handshake:
    """Every method but `turn` and `fail` is a collective."""

    serving = False

    def __init__(self, placement: Placement) -> None:
        self.placement, node = placement, placement.ranks_per_node
        self._counts_end = _FIELDS + MAX_CHUNKS * (RELAYED_TOKENS + node if node else NODE_TOKENS)

    def make_room(self, sums: int) -> None:
        """From now on the headers can carry this many statistics, which saves an all-reduce."""
        if self.placement.replicas == 1:
            group = self.placement.group("exchange")
            _room[group] = max(_room.get(group, 0), sums)

    @contextlib.contextmanager
    def turn(self, device: torch.device) -> Iterator[_Threads]:
        """Inside, no other thread of this process sends a message to these ranks."""
        ranks = self.placement.ranks
        threads = _threads.get(ranks) or _threads.setdefault(ranks, _Threads())
        with threads.lock:
            if set(threads.in_backward.values()) - {threading.get_ident()}:
                Handshake.fail(self, device)
                raise ValueError(
                    "Another thread is in a backward pass through sharded experts, and the two "
                    "would mix their messages; let them take turns, in the same order on every rank"
                )
            yield threads

    def agree(
        self,
        call: Call,
        device: torch.device,
        counts: Sequence[Tensor] = (),
        sums: Tensor | None = None,
    ) -> Agreement:
        """Raises on all ranks unless they make the same call. `counts` has an entry a chunk."""
        room = _room.get(self.placement.group("exchange"), 0)
        fit = sums is not None and len(sums) <= room and sums.dtype == torch.float64
        carried = sums if fit else None
        sent, received, waits = self._post(call, device, counts, carried)
        for wait in waits:
            wait()
        both = torch.stack([sent[:, : self._counts_end], received[:, : self._counts_end]]).cpu()
        calls = [Call(*fields) for fields in both[1, :, :_FIELDS].tolist()]
        if self.placement.tensor_parallel > 1 or len({c[:_AGREED] for c in calls}) > 1:
            self._compare(calls)
        if carried is not None:
            theirs = received[:, self._counts_end :][:, : len(carried)].view(torch.float64)
            totals: Any = lambda: theirs.sum(0)  # noqa: E731
        else:
            totals = None if sums is None else self.start_sum(call, sums)
        sent, received = both[:, :, _FIELDS:].unflatten(2, (MAX_CHUNKS, -1))
        return Agreement(calls, sent, received, totals)

    def fail(self, device: torch.device) -> None:
        """Makes the peers raise at their next handshake. It does not wait for them."""
        if self.placement.exchange_size > 1 and dist.is_initialized():
            self._post(Call(Status.FAILED), device)

    def start_sum(self, call: Call, sums: Tensor) -> Callable[[], Tensor]:
        """Starts adding up statistics over all replicas. Call the result for the totals."""
        placement = self.placement
        # Replicas exchange no headers, so the layer's numbers and their squares ride along.
        numbers = call.model % 64, call.deep_copies, call.layer  # Small, for exact sums.
        marks = torch.tensor([*numbers, *(n * n for n in numbers)], dtype=sums.dtype, device="cpu")
        totals = torch.cat([marks.to(sums.device, non_blocking=True), sums])
        work = dist.all_reduce(totals, group=placement.group("all"), async_op=True)

        def finish() -> Tensor:
            work.wait()
            spread = len(placement.ranks) * totals[3:6] - totals[:3].square()
            if spread.is_cpu and spread.any():
                name = Call(call.status, 0, call.model, call.deep_copies, call.layer)
                calls = from_every_rank(name, placement.group("all"))
                _require_same_fields(dict(zip(placement.ranks, calls, strict=True)))
            check_range("the spread of the MoE layers that the replicas run", spread.long(), 0, 1)
            return totals[6:]

        return finish

    def _announce_backward(self, first: Any, device: torch.device) -> None:
        """Raises unless all ranks' passes go through the same calls. It speaks for all of those."""
        with self.turn(device) as threads:
            end = lambda: threads.in_backward.clear()  # noqa: E731
            threads.in_backward[end] = threading.get_ident()
            after_backward(end)
            due = {first, *filter(will_run_in_backward, _awaiting_backward[self.placement])}
            call = Call(Status.BACKWARD, serial=hash(tuple(sorted({node.serial for node in due}))))
            sent, received, waits = self._post(call, device)
            for wait in waits:
                wait()
        if not sent.is_cpu:  # Reading the headers would wait for the device.
            assert_on_device((received == sent).all(), _SAME_ORDER)
        elif not torch.equal(received, sent):
            self._require_same_pass([Call(*row) for row in received[:, :_FIELDS].tolist()])
        for node in due:
            node.is_announced = True

    def _post(
        self,
        call: Call,
        device: torch.device,
        counts: Sequence[Tensor] = (),
        sums: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, list[Callable[[], object]]]:
        """Starts swapping the headers [peer, width]: those sent, those to come, and what waits."""
        placement, end, group = self.placement, self._counts_end, self.placement.group("exchange")
        fields = F.pad(torch.tensor(call, device="cpu"), (0, end + _room.get(group, 0) - _FIELDS))
        sent = fields.repeat(placement.exchange_size, 1).to(device, non_blocking=True)
        for room, own in zip(sent[:, _FIELDS:end].chunk(MAX_CHUNKS, 1), counts, strict=False):
            room[:, : own.shape[1]] = own
            if placement.expert_slices > 1:
                sent[:, Call._fields.index("rows")] += own[:, 0].sum()
        if sums is not None:
            sent[:, end : end + len(sums)] = sums.view(torch.int64)
        ones = [1] * len(sent)
        if sent.is_cpu and links_of.get(group):
            return sent, *start_duplex(sent, ones, ones, group)
        # Unlike gloo's sends and receives, its collective goes on if nobody waits for it.
        received, work = start_all_to_all(sent, ones, ones, group)
        return sent, received, [work.wait]

    def _compare(self, calls: list[Call]) -> None:
        self._require_same_pass(calls)
        self._require_same_call(list(calls))

    def _require_same_pass(self, calls: list[Call]) -> None:
        peers = dict(zip(self.placement.members("exchange"), calls, strict=True))
        if failed := [rank for rank, theirs in peers.items() if theirs.status == Status.FAILED]:
            raise ValueError(
                f"The MoE layer cannot run, because ranks {failed} raised; see their errors"
            )
        passes = dict.fromkeys(peers, "forward") | {
            rank: f"backward through the calls #{call.serial % 2**32:08x}"
            for rank, call in peers.items()
            if call.status == Status.BACKWARD
        }
        require_same("the MoE layer's pass", passes, _SAME_ORDER)

    def _require_same_call(self, calls: list[Call | None]) -> None:
        """A rank with None takes no part in the call."""
        ranks, same_tokens = self.placement.members("exchange"), self.placement.tensor_parallel
        made = {rank: call for rank, call in zip(ranks, calls, strict=True) if call is not None}
        _require_same_fields(made)
        for first in range(0, len(ranks), same_tokens):
            peers = ranks[first : first + same_tokens]
            tokens = {rank: made[rank].tokens if rank in made else "no call" for rank in peers}
            require_same("the number of tokens, which tensor-parallel ranks share", tokens)
            needs = {
                r: (c.x_needs_grad, c.weights_need_grad) for r, c in made.items() if r in peers
            }
            require_same("whether those tokens and their weights need gradients", needs or {0: 0})


def _require_same_fields(calls: dict[int, Call]) -> None:
    for name in Call._fields[1:_AGREED]:
        values = {rank: getattr(call, name) for rank, call in calls.items()}
        named = {r: _NAMED[name][v] for r, v in values.items()} if name in _NAMED else values
        require_same(f"the MoE layer's call ({name})", named, _ADVICE.get(name))


class BackwardHandshake(torch.autograd.Function):
    """Ends a call's graph, so backward meets it before any gradient of the call is sent."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, handshake: Handshake, serial: int) -> Tensor:
        ctx.handshake, ctx.serial, ctx.is_announced = handshake, serial, False
        _awaiting_backward[handshake.placement].add(ctx)
        # With a saved tensor here, activation checkpointing repeats the whole call on every rank.
        ctx.save_for_backward(y.new_empty(0))
        return y.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (saved,) = ctx.saved_tensors
        if not ctx.is_announced:
            ctx.handshake._announce_backward(ctx, saved.device)
        ctx.is_announced = False  # The graph may be kept for another pass.
        return grad, None, None
