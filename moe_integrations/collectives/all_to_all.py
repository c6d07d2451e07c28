"""An all-to-all of rows that runs in the background, in forward and in backward."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from moe_integrations.collectives.compression import Compression
from moe_integrations.collectives.shared_memory import LARGEST_MESSAGE, links_of
from moe_integrations.ops.tokens import combine

_TAG = 0x4D6F45  # Keeps our messages apart from a user's on the same group.
_ALIGNMENT = 8  # Bytes. Each tensor's part of a packed row can then be viewed in its own dtype.


def start_all_to_all(
    rows: Tensor, send: Sequence[int], receive: Sequence[int], group: ProcessGroup | None
) -> tuple[Tensor, dist.Work]:
    """Collective. Sends `send[r]` rows to rank r, and returns the buffer and its work."""
    rows = rows.detach().contiguous()
    with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors.
        received = torch.empty(sum(receive), *rows.shape[1:], dtype=rows.dtype, device=rows.device)
    return received, dist.all_to_all_single(received, rows, receive, send, group, async_op=True)


def all_to_all(
    rows: Tensor, send: Sequence[int], receive: Sequence[int], group: ProcessGroup | None
) -> Tensor:
    """Collective. The same, waited for and not differentiable."""
    received, work = start_all_to_all(rows, send, receive, group)
    work.wait()
    return received


def start_duplex(
    rows: Tensor, send: Sequence[int], receive: Sequence[int], group: ProcessGroup | None
) -> tuple[Tensor, list[Callable[[], object]]]:
    """Collective. The all-to-all of an exchange: the buffer, and the functions that wait for it.

    CPU ranks on one host use shared memory. gloo sends only after the receiver's go-ahead. Its own
    all-to-all posts the send first, so the go-ahead for the other direction waits behind that data.
    Here all receives are posted first.
    """
    links = links_of.get(group or dist.group.WORLD) if rows.is_cpu else None
    if not (links or (rows.is_cpu and "cpu:gloo" in dist.get_backend_config(group))):
        received, work = start_all_to_all(rows, send, receive, group)
        return received, [work.wait]
    me, rows = dist.get_rank(group), rows.detach()
    received = rows.new_empty(sum(receive), *rows.shape[1:])
    inbox = received.split_with_sizes(receive)
    outbox = [part.contiguous() for part in rows.split_with_sizes(send)]  # Repeats need no copy.
    peers = [(me + step) % len(send) for step in range(1, len(send))]
    waits: list[Callable[[], object]] = []
    for peer, part in ((peer, inbox[peer]) for peer in peers if receive[peer]):
        if links and part.nbytes <= LARGEST_MESSAGE:
            waits.append(links[peer].receive(part))
        else:
            waits.append(dist.irecv(part, group=group, group_src=peer, tag=_TAG).wait)  # type: ignore[union-attr]
    for peer, part in ((peer, outbox[peer]) for peer in peers if send[peer]):
        if links and part.nbytes <= LARGEST_MESSAGE:
            links[peer].send(part)
        else:
            waits.append(dist.isend(part, group=group, group_dst=peer, tag=_TAG).wait)  # type: ignore[union-attr]
    inbox[me].copy_(outbox[me])
    return received, waits


def in_graph(tensor: Tensor, wanted: bool) -> Tensor:
    """`tensor`, made to need a gradient if `wanted`, so that this rank joins in backward too."""
    return tensor.detach().requires_grad_() if wanted and not tensor.requires_grad else tensor


class Route(NamedTuple):
    """The rows of one all-to-all. In a dispatch, a token is one row for each rank that it needs."""

    send: Sequence[int]  # How many rows go to each rank.
    receive: Sequence[int]  # How many come from each rank.
    plan: Any = None  # A `Plan` of the rows, sorted by rank,
    token_of_row: Any = None  # and, as int64 [N], the token that each of them is.
    compression: Compression | None = None  # It has `encode(rows)` and `decode(sent, dtype)`.
    backend: str = "auto"  # For the kernel that adds up a token's rows.
    relay: Any = None  # With two levels: the counts within the node, in both directions.


def send_rows(
    tensors: Sequence[Tensor], route: Route, group: ProcessGroup | None, homeward: bool = False
) -> Callable[[], tuple[Tensor, ...]]:
    """Collective. Starts a differentiable all-to-all. Call the result to wait for the rows.

    Several tensors [N, width] travel as one message, and only the first is compressed. Each must
    need a gradient on all ranks or on none. If the route has a plan, they hold tokens. `homeward`
    rows take the route in reverse, and each token then gets the sum of its rows.

    Starting and waiting are two nodes of the graph. Backward meets them in the opposite order, so
    whatever overlaps the rows in forward overlaps their gradients too.
    """
    channel = _Channel(route, group, homeward, [tensor.requires_grad for tensor in tensors])
    return functools.partial(_Wait.apply, channel, _Start.apply(channel, *tensors))


@dataclass
class _Channel:
    """What the two nodes share. It holds a buffer only while that is on its way."""

    route: Route
    group: ProcessGroup | None
    homeward: bool  # In forward. Gradients go the other way.
    need_grad: list[bool]
    pending: Any = None

    def post(self, tensors: Sequence[Tensor | None], homeward: bool) -> None:
        send, receive, _, token_of_row, compression, *_ = self.route
        parts = {index: tensor for index, tensor in enumerate(tensors) if tensor is not None}
        dtypes = [None if tensor is None else tensor.dtype for tensor in tensors]
        if compression is not None and 0 in parts:
            parts[0] = compression.encode(parts[0])
        rows, columns = (next(iter(parts.values())), None) if len(parts) == 1 else _packed(parts)
        if token_of_row is not None and not homeward:
            rows = rows.index_select(0, token_of_row)
        counts = (receive, send) if homeward else (send, receive)
        self.pending = *start_duplex(rows, *counts, self.group), columns, dtypes, homeward

    def collect(self) -> tuple[Any, ...]:
        (rows, waits, columns, dtypes, homeward), self.pending = self.pending, None
        _, _, plan, _, compression, backend, _ = self.route
        for wait in waits:
            wait()
        # Not `rows` itself, which a work may still hold.
        parts = [dtype and rows.detach() for dtype in dtypes]
        for index, (own, dtype) in (columns or {}).items():
            parts[index] = rows[:, own].view(dtype)
        if compression is not None and parts[0] is not None:
            parts[0] = compression.decode(parts[0].contiguous(), dtypes[0])
        if plan is not None and homeward:
            return tuple([p if p is None else combine(p, plan, backend=backend) for p in parts])
        # The experts read tokens and weights in both passes, so those are copied out once.
        return tuple(
            [p.contiguous() if p is not None and p.is_floating_point() else p for p in parts]
        )


def _packed(parts: dict[int, Tensor]) -> tuple[Tensor, dict[int, tuple[slice, torch.dtype]]]:
    """The rows of all parts side by side, as bytes, and each part's columns and dtype."""
    pieces, columns, start = [], {}, 0
    for index, part in parts.items():
        width = part.shape[1] * part.element_size()
        flat = part.detach().contiguous().as_strided([part.numel()], [1])  # Even of one element.
        pieces.append(flat.view(torch.uint8).view(len(part), width))
        columns[index], padding = (slice(start, start + width), part.dtype), -width % _ALIGNMENT
        pieces += [pieces[-1].new_zeros(len(part), padding)] if padding else []
        start += width + padding
    return torch.cat(pieces, dim=1), columns


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, channel: _Channel, *tensors: Tensor) -> Tensor:
        ctx.channel = channel
        channel.post(tensors, channel.homeward)
        return tensors[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, ticket_grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.channel.collect()
        if torch.is_grad_enabled():
            grads = [g if g is None else _FirstOrder.apply(g, ticket_grad) for g in grads]
        return None, *grads


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, channel: _Channel, ticket: Tensor) -> tuple[Tensor, ...]:
        ctx.channel, tensors = channel, channel.collect()
        # Activation checkpointing recomputes from the first use of a saved tensor up to the last
        # one saved. Saving one here makes every rank repeat the whole all-to-all, at the same time.
        ctx.save_for_backward(ticket)
        ctx.set_materialize_grads(False)  # Or autograd would fill a gradient for the ids.
        ctx.shapes = [(tensor.shape, tensor.dtype) for tensor in tensors]
        ctx.mark_non_differentiable(
            *itertools.compress(tensors, (not n for n in channel.need_grad))
        )
        return tensors

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[None, Tensor]:
        (ticket,), channel = ctx.saved_tensors, ctx.channel
        grads = [
            ticket.new_zeros(shape, dtype=dtype) if need and grad is None else grad
            for grad, need, (shape, dtype) in zip(given, channel.need_grad, ctx.shapes, strict=True)
        ]
        with torch.no_grad():
            channel.post(grads, not channel.homeward)
        nothing = torch.empty_like(ticket)
        if torch.is_grad_enabled():
            nothing = _FirstOrder.apply(nothing, ticket, *grads)
        return None, nothing


class _FirstOrder(torch.autograd.Function):
    """A gradient whose own derivative raises.

    `once_differentiable` is cut off from the sources, so `autograd.grad` would pass it by.
    """

    @staticmethod
    def forward(ctx: Any, grad: Tensor, *sources: Tensor) -> Tensor:
        return grad.detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        raise NotImplementedError(
            "A second derivative passes through sharded experts, which have none; "
            "use a layer that is not sharded"
        )
