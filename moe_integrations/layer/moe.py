"""The MoE layer."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from moe_backends._torch import (
    exporting,
    in_backward,
    in_inference,
    in_reentrant_first_pass,
    in_transform,
)
from moe_integrations._checks import check_backend, check_choice, check_int, check_number
from moe_integrations.exchange.handshake import DTYPES
from moe_integrations.exchange.options import check_call_options
from moe_integrations.experts.builtin import RoutedExperts, SharedExpert
from moe_integrations.experts.mlp import Activation
from moe_integrations.layer import checks, compiled
from moe_integrations.layer.aux_loss import BalancedLayer, LossTie, TieLoss
from moe_integrations.layer.base import check_input, check_mask, keep_own_shard, mark_shard
from moe_integrations.layer.statistics import LastCall, StepCounts
from moe_integrations.ops.library import autocast
from moe_integrations.ops.tokens import as_rows
from moe_integrations.routing.balance import Balance, Sums, z_loss
from moe_integrations.routing.choice import ExpertChoice, GroupLimited, capacity, seats
from moe_integrations.routing.record import Routing, flattened, top_scores, with_ids
from moe_integrations.routing.routers import CosineRouter, Router

MAX_EXPERTS = 2**24


class MoE(BalancedLayer):
    """y = Σ weight · expert(x) over each token's `top_k` experts, with no residual.

    Building it touches no process group; `shard_experts` spreads it over ranks afterwards.

    Args:
        model_dim: D, the width of a token.
        hidden_dim: H, the width inside an expert. None with `experts`.
        num_experts: E, on all ranks together.
        activation: the gated "swiglu", "geglu", "geglu_tanh", "reglu" or "clamped_swiglu"; the
            plain "relu", "relu2", "gelu", "gelu_tanh" or "silu"; or an element-wise callable.
        dropout: on the experts' hidden layer.
        output_dim: the width of y, by default D.
        weigh_input: compute expert(weight · x) instead.
        shared_hidden_dim: above 0, adds an expert of this width that every token takes.
        shared_gate: multiply that expert by a learned sigmoid gate.
        normalize: divide a token's weights by their sum. None does when k > 1.
        capacity_factor: f. Unless it is 0, an expert keeps ⌈|f| · k · T / E⌉ of this rank's
            assignments.
        eval_capacity_factor: f in evaluation mode, if it differs.
        seat_by: who is kept first: the earlier "position", or the higher top "score".
        balance_weight, z_weight: the weights of the two losses that `add_aux_loss` adds.
        balance_loss: "switch", "gshard" or "load_importance".
        balance_scope: "global", "rank", "sequence" or "step".
        router: a module `router(x, mask, top_k, **arguments) -> Routing`, or a list of them.
        experts: a module `experts(rows [N, D], counts [local experts]) -> [N, D_out]` whose
            parameters lead with the expert dimension, or an `nn.ModuleList` of E modules.
    """

    def __init__(
        self,
        model_dim: int,
        hidden_dim: int | None,
        num_experts: int,
        top_k: int = 2,
        *,
        activation: Activation = "swiglu",
        bias: bool = False,
        dropout: float = 0.0,
        output_dim: int | None = None,
        weigh_input: bool = False,
        shared_hidden_dim: int = 0,
        shared_gate: bool = False,
        normalize: bool | None = None,
        capacity_factor: float = 0.0,
        eval_capacity_factor: float | None = None,
        seat_by: str = "position",
        balance_weight: float = 0.01,
        z_weight: float = 0.0,
        balance_loss: str = "switch",
        balance_scope: str = "global",
        router: nn.Module | Sequence[nn.Module] | None = None,
        experts: nn.Module | None = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_int("model_dim", model_dim)
        check_int("num_experts", num_experts, 1, MAX_EXPERTS)
        super().__init__(model_dim, num_experts, weigh_input, backend)
        check_int("top_k", top_k, 1, num_experts)
        check_int("output_dim", model_dim if output_dim is None else output_dim)
        check_int("shared_hidden_dim", shared_hidden_dim, 0)
        check_number("capacity_factor", capacity_factor)
        check_number("eval_capacity_factor", eval_capacity_factor or 0)
        check_number("balance_weight", balance_weight, 0)
        check_number("z_weight", z_weight, 0)
        check_choice("seat_by", seat_by, ["position", "score"])
        check_backend(backend)
        check_choice("dtype", dtype, DTYPES)
        if shared_gate and not shared_hidden_dim:
            raise ValueError("shared_gate is True, which needs a shared_hidden_dim above 0")
        self.hidden_dim, self.top_k, self.seat_by = hidden_dim, top_k, seat_by
        self.capacity_factor, self.eval_capacity_factor = capacity_factor, eval_capacity_factor
        self.balance_weight, self.z_weight = balance_weight, z_weight
        self.balance = Balance(balance_loss, balance_scope)

        common: dict[str, Any] = {"backend": backend, "device": device, "dtype": dtype}
        if router is None:
            router = Router(model_dim, num_experts, normalize=normalize, **common)
        elif normalize is not None:
            raise ValueError(f"normalize is {normalize}; with your own router, give it to that")
        self.router = router if isinstance(router, nn.Module) else nn.ModuleList(router)
        checks.check_routers(self.routers(), model_dim, num_experts, top_k, self.balance)
        for own in self.routers():
            if isinstance(own, Router) and own.backend == "auto":
                own.backend = backend

        mlp = {"activation": activation, "bias": bias, "dropout": dropout}
        if experts is None:
            check_int("hidden_dim", hidden_dim)
            dims = (model_dim, hidden_dim or 0, output_dim or model_dim)
            experts = RoutedExperts(num_experts, dims, **mlp, **common)
        else:
            unused = {} if shared_hidden_dim else mlp | {"output_dim": output_dim}
            checks.check_custom_experts(experts, num_experts, unused | {"hidden_dim": hidden_dim})
        self.experts = experts
        dims = (model_dim, shared_hidden_dim, output_dim or model_dim)
        self.shared = (
            SharedExpert(dims, shared_gate, **mlp, **common) if shared_hidden_dim else None
        )

        self._forget()
        for given in (self.router, self.experts) if device or dtype else ():
            given.to(device=device, dtype=dtype)
        self.register_state_dict_post_hook(mark_shard)
        self.register_load_state_dict_pre_hook(keep_own_shard)

    def _forget(self) -> None:
        """Starts the layer with no memory of any call."""
        biased = (hasattr(r, "update_bias") and getattr(r, "bias_rate", 1) for r in self.routers())
        self.step_counts = StepCounts() if any(biased) or self.balance.scope == "step" else None
        self.last_call: LastCall | None = None
        self.tie, self._handle = LossTie(), compiled.new_handle(self)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | dict.fromkeys(
            ["step_counts", "last_call", "tie", "_handle"]
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forget()

    def routers(self) -> list[nn.Module]:
        router = self.router
        return list(router) if isinstance(router, nn.ModuleList) else [router]

    def routing_group(self) -> int:
        choices = (getattr(router, "choice", None) for router in self.routers())
        return math.lcm(
            *(self.num_experts // c.groups for c in choices if isinstance(c, GroupLimited))
        )

    def reset_parameters(self) -> None:
        """Draws the weights anew, as the constructor does under the same seed."""
        for module in self.modules():
            if module is not self and hasattr(module, "reset_parameters"):
                module.reset_parameters()  # type: ignore[operator]

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        top_k: int | None = None,
        capacity_factor: float | None = None,
        routing: Routing | Tensor | None = None,
        router_index: int = 0,
        chunks: int | None = None,
        slice_mode: str | None = None,
        counted: Tensor | None = None,
        **router_arguments: Any,
    ) -> Tensor:
        """x [..., D] -> y [..., D_out]. A collective if the layer is sharded.

        Args:
            mask: bool [...], True for a real token. The others get zero output and gradient.
            top_k, capacity_factor: for this call only.
            routing: a `Routing` to use as it is, or ids [..., k] for the router to weigh afresh.
            router_index: which of several routers to use.
            chunks, slice_mode: the layout's options, for this call only.
            counted: bool [...]. Tokens that are False are computed, but count in no statistic or
                auxiliary loss.
        """
        try:
            if chunks is not None or slice_mode is not None:
                check_call_options(chunks, slice_mode)
            check_input(x, mask, self.model_dim, self.bare_experts)
            if self.idle:
                mask = x.new_zeros(x.shape[:-1], dtype=torch.bool)
            if mask is not None:
                x = x.where(mask[..., None], 0)  # Padding may hold NaN.
            routing, k = self._route(x, mask, top_k, routing, router_index, router_arguments)
            kept = self._seat(routing, mask, k, capacity_factor)
            measured = routing, kept, mask
            if counted is not None:
                check_mask("counted", counted, x)
                measured = _only(counted if mask is None else counted & mask, routing, kept)
            sums = self.balance.measure(
                *measured, x.shape[:-1], self.num_experts, self.z_weight > 0
            )
        except (ValueError, TypeError):
            self.report_error()
            raise
        real = None if mask is None else mask.flatten()
        mix = self.uncompiled_if_sharded(self._mix) if torch.compiler.is_compiling() else self._mix
        routing = routing if kept is routing.ids else with_ids(routing, kept)
        y = mix(as_rows(x), real, routing, sums, router_index, chunks, slice_mode)
        return y.reshape(*x.shape[:-1], y.shape[1]) if x.ndim != 2 else y

    def _route(
        self,
        x: Tensor,
        mask: Tensor | None,
        top_k: int | None,
        given: Routing | Tensor | None,
        router_index: int,
        arguments: dict[str, Any],
    ) -> tuple[Routing, int]:
        """A routing with a row for each token and -1 for masked ones, and its k."""
        router = self.router
        if router_index != 0 or isinstance(router, nn.ModuleList):
            check_int("router_index", router_index, 0, len(self.routers()) - 1)
            router = self.routers()[router_index]
        k = self.top_k if top_k is None else top_k
        check_int("top_k", k, 1, self.num_experts)
        if given is None:
            routing = router(x, mask, k, **arguments)
        else:
            routing, k = self._replay(router, x, mask, top_k, given, arguments)
        # Our own gate's output needs no check, unless a hook has put other tensors into it.
        ours = given is None and type(router) in (Router, CosineRouter)
        gates = getattr(routing, "gates", None) if ours else None
        if gates is None or gates.ids is not routing.ids or gates.probs is not routing.probs:
            trusted = not isinstance(given, Routing) and checks.is_built_in(router)
            routing = flattened(routing, x, self.num_experts, trusted)
            if torch.is_grad_enabled() and not torch.compiler.is_compiling():
                checks.warn_of_missing_losses(routing, self.balance_weight, self.z_weight)
        if mask is not None:
            routing = with_ids(routing, routing.ids.where(mask.reshape(-1, 1), -1))
        return routing, k

    def _replay(
        self,
        router: nn.Module,
        x: Tensor,
        mask: Tensor | None,
        top_k: int | None,
        given: Routing | Tensor,
        arguments: dict[str, Any],
    ) -> tuple[Routing, int]:
        """A replay has the k of its ids, unless those have a column for every expert to choose."""
        if isinstance(given, Routing):
            ids, sparse = given.ids, given.max_assignments is not None
        else:
            ids, sparse = given, isinstance(getattr(router, "choice", None), ExpertChoice)
        k = top_k or self.top_k
        if top_k is None and not sparse and isinstance(ids, Tensor) and ids.ndim:
            k = min(max(ids.shape[-1], 1), self.num_experts)
        if isinstance(given, Tensor):
            checks.check_takes_ids(router)
            return router(x, mask, k, **arguments | {"ids": given}), k
        if top_k is not None or arguments:
            unused = list(arguments) or ["top_k"]
            raise ValueError(f"routing is given, so no router runs; leave out {', '.join(unused)}")
        return given, k

    def _seat(self, routing: Routing, real: Tensor | None, k: int, factor: float | None) -> Tensor:
        """The ids, with -1 for those that find no seat."""
        if factor is None:
            factor = self.capacity_factor if self.training else self.eval_capacity_factor
        factor = self.capacity_factor if factor is None else factor
        check_number("capacity_factor", factor)
        if factor == 0:
            return routing.ids
        priority = top_scores(routing) if self.seat_by == "score" else None
        seat = seats(routing.ids, self.num_experts, priority, self.backend)
        tokens = seat.new_full((), seat.shape[0]) if real is None else real.sum()
        return routing.ids.where(seat < capacity(factor, k, tokens, self.num_experts), -1)

    def _mix(
        self,
        x: Tensor,
        real: Tensor | None,
        routing: Routing,
        sums: Sums,
        router_index: int,
        chunks: int | None,
        slice_mode: str | None,
    ) -> Tensor:
        """Runs the experts on x [T, D], and ties the auxiliary loss to the result."""
        # A transform's tensors must not outlive it, so the layer cannot keep them.
        transformed = not torch.compiler.is_compiling() and in_transform()
        call = autocast(x), routing.ids, routing.weights, routing.max_assignments
        run_shared = lambda: None if self.shared is None else self.shared(x, real)  # noqa: E731
        if self.exchange is None:
            shared, y = run_shared(), self.run_experts(*call, None)
        else:
            own = None if transformed else sums.detached().packed()
            y, totals, shared = self.exchange(self, *call, own, run_shared, chunks, slice_mode)
            if totals is not None:
                placement = self.exchange.handshake.placement
                sums = sums.over_ranks(totals, len(placement.ranks), placement.tensor_parallel)
        if shared is not None:
            if shared.shape[1] != y.shape[1]:
                raise ValueError(f"output_dim is {shared.shape[1]}; the experts give {y.shape[1]}")
            y = y + shared
        if transformed:
            checks.warn_of_transform(self.balance_weight or self.z_weight, self.training)
        if transformed or exporting() or (torch.jit.is_tracing() and not self.training):
            return y
        return self._tie_loss(y, sums, router_index)

    def _tie_loss(self, y: Tensor, sums: Sums, router: int) -> Tensor:
        compiling, with_grad = torch.compiler.is_compiling(), torch.is_grad_enabled()
        earlier_load = None
        if self.balance.scope == "step" and self.training and self.step_counts is not None:
            like = sums.detached().packed()
            earlier_load = Sums.unpack(
                compiled.earlier_sums(like, self._handle, router)
                if compiling
                else self.step_counts.earlier(router, like)
            ).load
        elif not (compiling or with_grad) and in_inference():
            vars(self)["last_call"] = LastCall(sums, None)
            return y

        if self.balance_weight:
            value = self.balance.of_sums(sums, earlier_load, self.balance_weight)
        else:
            value = sums.counts.new_zeros((), dtype=torch.float32)
        value = value + self.z_weight * z_loss(sums) if self.z_weight else value
        entry = earlier_load, router, self.training, with_grad, value.requires_grad
        if compiling:
            unique = torch.empty(0)  # The compiler merges equal calls, but never two of `empty`.
            zero = compiled.book(self._handle, value, sums.packed().detach(), *entry, unique)
            return y + zero.to(y.dtype)
        self._book(value.detach(), sums.detached(), *entry)
        return TieLoss.apply(y, value, self.tie) if value.requires_grad else y

    def _book(
        self,
        value: Tensor,
        sums: Sums,
        earlier_load: Tensor | None,
        router: int,
        training: bool,
        with_grad: bool,
        tied: bool,
    ) -> None:
        """Remembers a call, unless activation checkpointing is only repeating it."""
        if in_backward():
            return
        vars(self)["last_call"] = LastCall(sums, earlier_load)  # A module's setattr is slow.
        if with_grad or in_reentrant_first_pass():
            self.tie.book(value, tied, doubtful=not with_grad and not training)
            if training and self.step_counts is not None:
                self.step_counts.add(router, sums.packed())

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, top_k={self.top_k}"


def _only(real: Tensor, routing: Routing, kept: Tensor) -> tuple[Routing, Tensor, Tensor]:
    """What `Balance.measure` takes, as if the other tokens had been masked."""
    ids, kept = (chosen.where(real.reshape(-1, 1), -1) for chosen in (routing.ids, kept))
    return Routing(ids, routing.weights, routing.probs, routing.logits, routing.load), kept, real
