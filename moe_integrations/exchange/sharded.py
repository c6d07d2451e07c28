"""The exchange between ranks. Every method but `report_error` is a collective."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moe_backends._torch import in_backward, in_reentrant_first_pass
from moe_backends.checks import check_range
from moe_backends.records import sum_dtype
from moe_integrations.collectives.all_to_all import in_graph
from moe_integrations.collectives.groups import from_every_rank
from moe_integrations.collectives.slices import Slices
from moe_integrations.collectives.wire import Wire
from moe_integrations.exchange import header
from moe_integrations.exchange.announcement import Announcement
from moe_integrations.exchange.header import DTYPES, EXCHANGE_DTYPES, Call, Headers, Status
from moe_integrations.exchange.hops import plan_hops
from moe_integrations.exchange.journey import Destination, set_out
from moe_integrations.exchange.local import SLICE_MODES, Exchange, Experts, Transport
from moe_integrations.exchange.placement import Placement
from moe_integrations.exchange.same_tokens import TokenSplit
from moe_integrations.exchange.server import Server
from moe_integrations.exchange.turns import turns_of
from moe_integrations.ops.library import autocast_dtype

_serials = itertools.count(1)


@dataclass
class ShardedExchange(Exchange):
    """Sends each token once to each rank that it needs. Expert gradients get `grad_scale`."""

    placement: Placement
    layer: int  # Tells this layer from the model's others.
    grad_scale: float
    transport: Transport
    backend: str
    server: Server | None = None
    model: int = 0  # Tells its model from others,
    deep_copies: int = 0  # and a copy from its original.
    watch: Callable[[Any], None] | None = None  # Is shown the experts in each call that trains.

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedExchange":
        watch = copy.deepcopy(self.watch, memo)
        return replace(self, server=None, deep_copies=self.deep_copies + 1, watch=watch)

    def in_turn(self, call: Callable[..., Tensor], x: Tensor, *rest: Any) -> Tensor:
        """Runs a call of the layer from `start` to its end, while other threads wait."""
        with (turns := turns_of(self.placement.ranks)).lock:
            turns.require_no_other_backward(self.placement, x.device)
            return call(x, *rest)

    def start(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        experts: Experts,
        rows: int | None,
        transport: Transport,
    ) -> Callable[[], Tensor]:
        if self.placement.replicas > 1 and torch.is_grad_enabled():
            # FSDP2 reduces a unit's gradients when its input gets one, so replicas must agree.
            x = in_graph(x, any(hasattr(module, "unshard") for module in experts.experts.modules()))
        if self.placement.exchange_size == 1:
            return super().start(x, ids, weights, experts, rows, transport)
        call = self._describe(x, weights, experts, transport)
        own_ids = TokenSplit(self.placement, len(x)).take(ids)
        owners = own_ids // (experts.num_experts // self.placement.expert_parallel)
        census = header.take_census(self.placement, owners, call.chunks)
        if self.server is None:
            headers = header.swap(self.placement, call, census)
            header.require_same_call(self.placement, list(headers.calls))
        else:
            headers = self.server.wait_for_turn(call, census)
        if self.watch is not None and call.gradients and not in_backward():
            self.watch(experts)
        return self.run(x, ids, weights, experts, call, headers)

    def run(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        experts: Experts,
        call: Call,
        headers: Headers,
    ) -> Callable[[], Tensor]:
        """`start`, once the headers agree on `call`."""
        placement, split = self.placement, TokenSplit(self.placement, len(x))
        # If one rank needs a gradient, all must carry it.
        x_grad = any(theirs.x_needs_grad for theirs in headers.calls)
        weights_grad = any(theirs.weights_need_grad for theirs in headers.calls)
        experts_grad = any(theirs.experts_need_grad for theirs in headers.calls)
        routes = torch.cat([part.to(sum_dtype(x.dtype)) for part in (ids, weights)], dim=1)
        x, routes = split.take(in_graph(x, x_grad)), split.take(in_graph(routes, weights_grad))

        owner, index = divmod(placement.position % placement.exchange_size, placement.expert_slices)
        count, slices = experts.num_experts // placement.expert_parallel, None
        whole = placement.expert_slices > 1 and _moves_weights(call, headers)
        if placement.expert_slices > 1:
            slices = Slices(index, placement.expert_slices, whole, placement.group("slices"))
        local = range(owner * count, (owner + 1) * count)
        wire = Wire(EXCHANGE_DTYPES[call.exchange_dtype], self.backend)
        here = Destination(
            experts, local, slices, x_grad or weights_grad or experts_grad, self.backend, wire
        )

        chunks = zip(_in_chunks(x, call.chunks), _in_chunks(routes, call.chunks), strict=True)
        begin = Announcement(placement, headers.calls[0].serial, x.device)
        firsts = [*[None] * (call.chunks - 1), begin]  # Backward meets the last chunk first.
        finish = set_out(
            [
                here.travel(
                    *chunk, *plan_hops(placement, headers, i, whole), self.grad_scale, first
                )
                for i, (chunk, first) in enumerate(zip(chunks, firsts, strict=True))
            ]
        )
        return lambda: split.join(finish())

    def start_sum(self, sums: Tensor) -> Callable[[], Tensor]:
        placement = self.placement
        if self.server is not None or not (torch.is_grad_enabled() or in_reentrant_first_pass()):
            return lambda: sums
        # Replicas exchange no headers, so the layer's numbers and their squares ride along.
        numbers = self.model % 64, self.deep_copies, self.layer  # Small, for exact sums.
        marks = torch.tensor([*numbers, *(n * n for n in numbers)], dtype=sums.dtype, device="cpu")
        totals = torch.cat([marks.to(sums.device, non_blocking=True), sums.detach()])
        work = dist.all_reduce(totals, group=placement.group("all"), async_op=True)

        def finish() -> Tensor:
            work.wait()
            if placement.replicas > 1:
                self._require_same_layer(len(placement.ranks) * totals[3:6] - totals[:3].square())
            # The value of all ranks, with the gradient that DDP's mean over ranks makes exact.
            own = len(placement.ranks) * (sums - sums.detach())
            return (totals[6:] + own) / placement.tensor_parallel

        return finish

    def most_tokens(self, x: Tensor) -> int:
        if self.server is not None:  # The ranks are not making the same call.
            return len(x)
        call = self._named()._replace(tokens=len(x))
        calls = header.swap(
            self.placement, call, header.empty_census(self.placement, x.device)
        ).calls
        header.require_same_call(self.placement, list(calls))
        return max(theirs.tokens for theirs in calls)

    def report_error(self, device: torch.device) -> None:
        if self.server is not None:
            self.server.fail()
        elif self.placement.exchange_size > 1 and dist.is_initialized():
            header.post_failure(self.placement, device)

    def _describe(self, x: Tensor, weights: Tensor, experts: Experts, transport: Transport) -> Call:
        with_grad, parameters = torch.is_grad_enabled(), list(experts.experts.parameters())
        if with_grad and self.server is not None:
            raise ValueError("Gradients are on, but serve_experts serves only no-grad calls")
        return Call(
            Status.CALLING,
            self.server is not None,
            self.model,
            self.deep_copies,
            self.layer,
            experts.adapters_in_use,
            experts.num_experts,
            x.shape[1],
            weights.shape[1],
            DTYPES.index(x.dtype),
            DTYPES.index(autocast_dtype(x.device)),
            2 if in_reentrant_first_pass() and self.server is None else int(with_grad),
            transport.chunks or self.transport.chunks or 1,
            SLICE_MODES.index(transport.slice_mode or self.transport.slice_mode or "auto"),
            EXCHANGE_DTYPES.index(self.transport.dtype),
            len(x),
            sum(parameter.numel() for parameter in parameters),
            with_grad and x.requires_grad,
            with_grad and weights.requires_grad,
            with_grad and any(parameter.requires_grad for parameter in parameters),
            next(_serials),
        )

    def _named(self) -> Call:
        return Call(
            Status.CALLING, model=self.model, deep_copies=self.deep_copies, layer=self.layer
        )

    def _require_same_layer(self, spread: Tensor) -> None:
        if spread.is_cpu and spread.any():
            calls = from_every_rank(self._named(), self.placement.group("all"))
            header.require_agreement(dict(zip(self.placement.ranks, calls, strict=True)))
        check_range("the spread of the MoE layers that the replicas run", spread.long(), 0, 1)


def _in_chunks(rows: Tensor, chunks: int) -> tuple[Tensor, ...]:
    if chunks == 1:
        return (rows,)
    # split, unlike tensor_split, is one node in backward.
    return rows.split([len(rows) // chunks + (i < len(rows) % chunks) for i in range(chunks)])


def _moves_weights(call: Call, headers: Headers) -> bool:
    """Whether ranks gather the other slices, instead of sending tokens to them and back."""
    if SLICE_MODES[call.slice_mode] != "auto":
        return SLICE_MODES[call.slice_mode] == "data"
    token_elements = 2 * call.model_dim * int(headers.received[..., header.ALL_ROWS].sum())
    return sum(theirs.expert_elements for theirs in headers.calls) < token_elements
