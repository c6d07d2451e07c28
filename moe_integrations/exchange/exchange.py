"""One call of a sharded layer: a handshake, then dispatch, the experts and combine, in chunks."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from moe_backends._torch import in_backward, in_reentrant_first_pass, in_transform
from moe_backends.records import sum_dtype
from moe_integrations.collectives.all_to_all import in_graph
from moe_integrations.collectives.compression import Compression
from moe_integrations.collectives.slices import Slices
from moe_integrations.exchange.dispatcher import (
    RELAYED_TOKENS,
    REPEATS,
    AllToAllDispatcher,
    Dispatcher,
    LocalDispatcher,
    TwoLevelDispatcher,
)
from moe_integrations.exchange.handshake import (
    COMPRESSIONS,
    DTYPES,
    REENTRANT,
    Agreement,
    BackwardHandshake,
    Call,
    Handshake,
    Status,
)
from moe_integrations.exchange.options import SLICE_MODES, LayoutOptions
from moe_integrations.exchange.placement import Placement
from moe_integrations.exchange.tensor_parallel import TokenSplit
from moe_integrations.experts.expert_map import ExpertMap, Shard
from moe_integrations.ops.library import autocast_dtype

_serials = itertools.count(1)


class Experts(Protocol):
    """A sharded layer, as its exchange sees it."""

    experts: nn.Module
    num_experts: int
    expert_map: ExpertMap
    shard: Shard
    backend: str

    @property
    def adapters_in_use(self) -> int:
        """A hash of the adapters that are switched on, since they decide the results too."""

    def run_experts(
        self, x: Tensor, ids: Tensor, weights: Tensor, rows: int | None, slices: Slices | None
    ) -> Tensor:
        """x [T, D], slots and weights [T, k] -> [T, D_out]. `rows` bounds the live ids."""


class _Chunk(NamedTuple):
    x: Tensor
    slots: Tensor
    weights: Tensor
    route: Any = None  # Before the handshake, only its plan.
    rows: int | None = None  # A bound on the assignments that it brings to this rank.


@dataclass
class Exchange:
    """It multiplies the experts' gradients by `grad_scale`, whatever module they are."""

    handshake: Handshake
    options: LayoutOptions
    grad_scale: float
    layer: int  # These three tell the layer from others: its place in its model,
    model: int = 0  # the model's number,
    deep_copies: int = 0  # and how many copies lie between the layer and its original.
    watch: Callable[[Any], None] | None = None  # It is shown the layer in each call that trains.
    dispatcher: Dispatcher = None  # type: ignore[assignment]
    arrivals: Tensor | None = None  # The sum of the offsets [slots + 1] of the experts' plans.
    has_trained: bool = False  # Whether any call has had gradients.

    def __deepcopy__(self, memo: dict[int, Any]) -> "Exchange":
        handshake, watch = Handshake(self.handshake.placement), copy.deepcopy(self.watch, memo)
        return replace(self, handshake=handshake, deep_copies=self.deep_copies + 1, watch=watch)

    def configure(self, layer: Experts, **changes: Any) -> None:
        """Changes some options, and makes the dispatcher that they and the layout ask for."""
        self.options, placement = replace(self.options, **changes), self.handshake.placement
        ours = TwoLevelDispatcher if placement.ranks_per_node else AllToAllDispatcher
        kind = LocalDispatcher if placement.exchange_size == 1 else self.options.dispatcher or ours
        if type(self.dispatcher) is not kind:
            self.dispatcher = kind(placement, len(layer.shard.experts), layer.backend)

    def __call__(
        self,
        layer: Experts,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        rows: int | None = None,
        sums: Tensor | None = None,
        meanwhile: Callable[[], Any] = lambda: None,
        chunks: int | None = None,
        slice_mode: str | None = None,
    ) -> tuple[Tensor, Any, Any]:
        """Collective. x [T, D], experts and weights [T, k] -> y [T, D_out].

        It also returns the total of the statistics `sums` over all ranks, or None if the call has
        no gradients, and the result of `meanwhile`, which runs while the tokens are on their way.
        """
        placement = self.handshake.placement
        if placement.replicas > 1 and torch.is_grad_enabled():
            # FSDP2 reduces a unit's gradients when its input gets one, so replicas must agree.
            x = in_graph(x, any(hasattr(module, "unshard") for module in layer.experts.modules()))
        with self.handshake.turn(x.device):
            call = self._describe(layer, x, weights, chunks, slice_mode)
            own = sums if call.gradients else None
            self.has_trained |= bool(call.gradients)
            if placement.exchange_size > 1:
                y, other, totals = self._across_ranks(layer, x, ids, weights, call, own, meanwhile)
            else:
                totals = None if own is None else self.handshake.start_sum(call, own)
                chunk = _Chunk(x, layer.expert_map.locate(ids), weights, rows=rows)
                y, other = self._round_trip(layer, [chunk], None, False, meanwhile)
            return y, totals and totals(), other

    def serve(self, layer: Experts, call: Call, agreement: Agreement, device: torch.device) -> None:
        """Collective. Takes part in the peers' `call`, with no tokens."""
        x = torch.empty(0, call.model_dim, dtype=DTYPES[call.dtype], device=device)
        weights, dtype = x.new_empty(0, call.top_k, dtype=sum_dtype(x.dtype)), DTYPES[call.autocast]
        slices = _choose_slices(self.handshake.placement, layer.shard, call, agreement)
        chunks, _ = self._cut(layer, x, weights.long(), weights, call, slices)
        with torch.no_grad(), torch.autocast(device.type, dtype, enabled=dtype is not None):
            self._round_trip(layer, self._routed(layer, chunks, call, agreement), slices, False)

    def most_tokens(self, x: Tensor) -> int:
        """Collective. The most tokens that any rank of the exchange has in this call."""
        if self.handshake.serving:  # The ranks are not making the same call.
            return len(x)
        call = Call(Status.CALLING, 0, self.model, self.deep_copies, self.layer, tokens=len(x))
        return max(theirs.tokens for theirs in self.handshake.agree(call, x.device).calls)

    def _describe(
        self, layer: Experts, x: Tensor, weights: Tensor, chunks: int | None, slice_mode: str | None
    ) -> Call:
        with_grad, serving = torch.is_grad_enabled(), self.handshake.serving
        if self.dispatcher.size > 1 and in_transform():
            self.handshake.fail(x.device)
            raise NotImplementedError(
                "A sharded MoE layer is called under torch.func or in forward mode; use "
                "backward(), or a layer that is not sharded"
            )
        if self.dispatcher.size > 1 and with_grad and serving:
            raise ValueError("Gradients are on, but serve_experts serves only no-grad calls")
        parameters = list(layer.experts.parameters())
        return Call(
            Status.CALLING,
            inside_serve_experts=serving,
            model=self.model,
            deep_copies=self.deep_copies,
            layer=self.layer,
            adapters=layer.adapters_in_use,
            num_experts=layer.num_experts,
            expert_map=hash(layer.expert_map),
            model_dim=x.shape[1],
            top_k=weights.shape[1],
            dtype=DTYPES.index(x.dtype),
            autocast=DTYPES.index(autocast_dtype(x.device)),
            gradients=0 if serving else REENTRANT if in_reentrant_first_pass() else with_grad,
            chunks=chunks or self.options.chunks or 1,
            slice_mode=SLICE_MODES.index(slice_mode or self.options.slice_mode or "auto"),
            exchange_dtype=COMPRESSIONS.index(self.options.exchange_dtype),
            tokens=len(x),
            expert_bytes=sum(p.numel() * p.element_size() for p in parameters),
            x_needs_grad=with_grad and x.requires_grad,
            weights_need_grad=with_grad and weights.requires_grad,
            experts_need_grad=with_grad and any(p.requires_grad for p in parameters),
            serial=next(_serials),
        )

    def _across_ranks(
        self,
        layer: Experts,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        call: Call,
        sums: Tensor | None,
        meanwhile: Callable[[], Any],
    ) -> tuple[Tensor, Any, Callable[[], Tensor] | None]:
        placement, weights = self.handshake.placement, weights.to(sum_dtype(x.dtype))
        split = TokenSplit(placement, len(x)) if placement.tensor_parallel > 1 else None
        if split:
            x, ids, weights = map(split.take, (x, ids, weights))
        chunks, counts = self._cut(layer, x, ids, weights, call, None)
        agreement = self.handshake.agree(call, x.device, counts, sums)
        if self.watch is not None and call.gradients and not in_backward():
            self.watch(layer)

        slices = None
        if placement.expert_slices > 1:
            slices = _choose_slices(placement, layer.shard, call, agreement)
            chunks = self._cut(layer, x, ids, weights, call, slices)[0] if slices.whole else chunks
        backward = any(
            c.x_needs_grad or c.weights_need_grad or c.experts_need_grad for c in agreement.calls
        )
        chunks = self._routed(layer, chunks, call, agreement)
        y, other = self._round_trip(layer, chunks, slices, backward, meanwhile)
        y = split.join(y) if split else y
        if y.requires_grad:
            y = BackwardHandshake.apply(y, self.handshake, agreement.calls[0].serial)
        return y, other, agreement.totals

    def _cut(
        self,
        layer: Experts,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        call: Call,
        slices: Slices | None,
    ) -> tuple[list[_Chunk], list[Tensor]]:
        """The chunks, with a plan in place of a route, and their counts for the handshake.

        A token goes to every slice of its expert or, if the ranks compute whole experts, to the
        rank that has the sender's slice.
        """
        slots = layer.expert_map.locate(ids, slices.index if slices and slices.whole else None)
        if slots.shape != weights.shape:
            weights = weights.repeat_interleave(layer.shard.slices, dim=1)
        parts: Any = [(x, slots, weights)]
        if call.chunks > 1:  # split, unlike tensor_split, is one node in backward.
            sizes = [len(part) for part in slots.tensor_split(call.chunks)]
            parts = list(zip(*(tensor.split(sizes) for tensor in parts[0]), strict=True))
        plans, counts = zip(*(self.dispatcher._plan(part[1]) for part in parts), strict=True)
        return list(map(_Chunk, *zip(*parts, strict=True), plans)), list(counts)

    def _routed(
        self, layer: Experts, chunks: list[_Chunk], call: Call, agreement: Agreement
    ) -> list[_Chunk]:
        """The chunks with their routes. If one rank needs a gradient, all must carry it."""
        anyone = Call(*map(any, zip(*agreement.calls, strict=True)))
        dtype, routed = COMPRESSIONS[call.exchange_dtype], []
        for index, (x, slots, weights, plan, _) in enumerate(chunks):
            received = agreement.received[:, index]
            route = self.dispatcher._route(plan, agreement.sent[:, index], received)
            route = route._replace(compression=dtype and Compression(dtype, layer.backend))  # type: ignore[arg-type]
            x = in_graph(x, bool(anyone.x_needs_grad))
            weights = in_graph(weights, bool(anyone.weights_need_grad))
            routed.append(_Chunk(x, slots, weights, route, int(received[:, : REPEATS + 1].sum())))
        return routed

    def _round_trip(
        self,
        layer: Experts,
        chunks: list[_Chunk],
        slices: Slices | None,
        backward: bool,
        meanwhile: Callable[[], Any] = lambda: None,
    ) -> tuple[Tensor, Any]:
        """All chunks set out at once, so that one travels while another is computed."""
        arrivals = [self.dispatcher.dispatch(*chunk[:4]) for chunk in chunks]
        other, scale, returns = meanwhile(), self.grad_scale, []
        for arrive, chunk in zip(arrivals, chunks, strict=True):
            x, slots, weights, handle = arrive()
            # Gradients are scaled on their way to the experts, and unscaled on their way back.
            x, weights = scale_gradient(x, 1 / scale), scale_gradient(weights, 1 / scale)
            y = in_graph(layer.run_experts(x, slots, weights, chunk.rows, slices), backward)
            returns.append(self.dispatcher.combine(scale_gradient(y, scale), handle))
            del x, weights, y  # Or the last chunk's rows would stay while the results travel.
        results = [wait() for wait in returns]
        return results[0] if len(results) == 1 else torch.cat(results), other


def scale_gradient(tensor: Tensor, factor: float) -> Tensor:
    """`tensor`, whose gradient is multiplied by `factor`."""
    if factor != 1 and tensor.requires_grad:
        tensor = tensor.view_as(tensor)
        tensor.register_hook(lambda grad: grad if grad is None else grad * factor)
    return tensor


def _choose_slices(placement: Placement, shard: Shard, call: Call, agreement: Agreement) -> Any:
    """Whether ranks gather each other's slices, or send them tokens. None if there are no slices.

    The agreement's counts assume that tokens go to every slice. If they do not, it corrects them.
    """
    if shard.slices == 1:
        return None
    token_elements = 2 * call.model_dim * sum(c.rows for c in agreement.calls) // shard.slices
    token_bytes = token_elements * (DTYPES[call.dtype] or torch.float32).itemsize
    fewer_weights = sum(c.expert_bytes for c in agreement.calls) < token_bytes
    whole = {"auto": fewer_weights, "data": True, "model": False}[SLICE_MODES[call.slice_mode]]
    for counts in (agreement.sent, agreement.received) if whole else ():
        for by_rank in (counts, counts[:, :, RELAYED_TOKENS:].movedim(2, 0)):
            by_rank[torch.arange(len(by_rank), device="cpu") % shard.slices != shard.piece] = 0
    return Slices(shard.piece, shard.slices, whole, placement.group("slices"))
