"""`MoE`, built from the flags, with the routing rules that only fairseq's branches have."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from moe_backends.gating import normalized
from moe_integrations._toolkit.layers import (
    CosineRouter,
    ExpertChoice,
    GroupLimited,
    MoE,
    Router,
    Routing,
    TopK,
    count,
    layers_in,
    top_k,
    with_ids,
)
from moe_integrations.fairseq.config import MoEConfig


class MoELayer(MoE):
    """It starts on the meta device, so that a rank allocates only the experts that it keeps."""

    upcycled = False  # Whether its experts have been loaded from a dense network.

    def __init__(
        self, config: MoEConfig, dim: int, hidden_dim: int, layers: int, **experts: Any
    ) -> None:
        total, fraction = config.moe_expert_count, config.moe_eval_capacity_token_fraction
        averaged = layers if config.moe_gate_loss_combine_method == "average" else 1
        super().__init__(
            dim,
            config.moe_expert_ffn_dim or hidden_dim,
            total,
            config.top_k,
            bias=True,
            shared_hidden_dim=config.moe_shared_ffn_dim,
            capacity_factor=config.moe_capacity_factor,
            eval_capacity_factor=fraction * total / config.top_k or None,
            seat_by="score" if config.moe_batch_prioritized_routing else "position",
            balance_weight=config.moe_gate_loss_wt / averaged,
            z_weight=config.moe_z_loss_wt,
            balance_loss=config.moe_balance_loss,
            balance_scope=config.moe_balance_scope,
            router=_router(config, dim),
            backend=config.moe_backend,
            device="meta",
            **experts,
        )
        self.register_load_state_dict_pre_hook(_allocate)
        self.config = config
        # Of the last call on this rank: [2, 2, E], the first and second choices, made and dropped.
        self.choices: Tensor | None = None
        self.exchange_seconds = 0.0

    def forward(self, x: Tensor, padding: Tensor | None = None) -> Tensor:  # type: ignore[override]
        """x [time, batch, D]; padding [batch, time] is True where there is no token."""
        y = super().forward(x.transpose(0, 1), None if padding is None else ~padding.bool())
        if (chance := self.config.moe_fom) and self.training:
            y = y * (torch.rand(*y.shape[:2], 1, device=y.device) >= chance)
        elif chance:
            y = y * (1 - chance)
        return y.transpose(0, 1)

    def _seat(self, routing: Routing, real: Tensor | None, k: int, factor: float | None) -> Tensor:
        ids = routing.ids
        if self.config.moe_second_expert_policy == "random" and k == 2:
            ids = torch.stack([ids[:, 0], ids[:, 1].where(self._takes_second(routing), -1)], 1)
        kept = super()._seat(with_ids(routing, ids), real, k, factor)
        if routing.max_assignments is None:  # Else the experts chose, and no choice is first.
            made_and_dropped = torch.stack([routing.ids, ids.where(kept < 0, -1)])[..., :2]
            counts = count(made_and_dropped.transpose(1, 2).flatten(0, 1), self.num_experts)
            self.choices = counts.unflatten(0, (2, -1))
        return kept

    def _takes_second(self, routing: Routing) -> Tensor:
        """[T], True with a chance of twice the second expert's gate."""
        gates = routing.weights
        if routing.probs is not None and not self.config.moe_normalize_gate_prob_before_dropping:
            gates = routing.probs.gather(1, routing.ids.clamp(min=0))
        return 2 * gates[:, 1] > torch.rand_like(gates[:, 1])

    def _mix(self, x: Tensor, real: Tensor | None, routing: Routing, *others: Any) -> Tensor:
        config, (ids, weights) = self.config, routing[:2]
        may_drop = self.capacity_factor or self.eval_capacity_factor
        may_drop = may_drop or config.moe_second_expert_policy == "random"
        if may_drop and self.top_k > 1 and not config.moe_normalize_gate_prob_before_dropping:
            weights = normalized(weights.where(ids >= 0, 0)) * config.moe_router_scale
        if config.moe_eom and self.training:
            ids = ids.where(torch.rand_like(weights) >= config.moe_eom, -1)
        elif config.moe_eom:
            weights = weights * (1 - config.moe_eom)
        self.exchange_seconds = -time.perf_counter()
        y = super()._mix(x, real, routing._replace(ids=ids, weights=weights), *others)
        self.exchange_seconds += time.perf_counter()
        return y

    def run_experts(self, *arguments: Any) -> Tensor:
        started = time.perf_counter()
        y = super().run_experts(*arguments)
        self.exchange_seconds -= time.perf_counter() - started
        return y


def _allocate(layer: MoELayer, *_: object) -> None:
    if any(parameter.is_meta for parameter in layer.parameters()):
        layer.to_empty(device="cpu")


@dataclass(frozen=True)
class _SampledSecond(TopK):
    """The best expert, and one drawn from the others in proportion to its score."""

    def __call__(self, scores: Tensor, mask: Tensor | None, k: int, backend: str) -> Tensor:
        first = top_k(scores, 1, backend)
        race = (scores / torch.empty_like(scores).exponential_()).scatter(1, first, -torch.inf)
        return torch.cat([first, top_k(race, 1, backend)], dim=1)


def _router(config: MoEConfig, dim: int) -> Router:
    choice = TopK()
    if config.moe_router_choice == "group_limited":
        choice = GroupLimited(config.moe_router_groups, config.moe_router_top_groups)
    elif config.moe_router_choice == "expert_choice":
        choice = ExpertChoice()
    elif config.moe_second_expert_policy == "sampling" and config.top_k == 2:
        choice = _SampledSecond()
    return (CosineRouter if config.moe_router == "cosine" else Router)(
        dim,
        config.moe_expert_count,
        scores="sigmoid" if config.moe_router == "sigmoid" else "softmax",
        choice=choice,
        scale=config.moe_router_scale,
        noise=config.moe_router_noise,
        bias_rate=config.moe_router_bias_rate,
        device="meta",
    )


def moe_layers(model: object) -> list[MoE]:
    """Ours and a user's own, in a model that may be wrapped. Some criteria get a stand-in."""
    return list(layers_in(model, MoE).values()) if isinstance(model, nn.Module) else []


def config_of(model: nn.Module) -> MoEConfig:
    """The flags of the model's layers. A user's own `MoE` has the defaults."""
    ours = (layer.config for layer in moe_layers(model) if isinstance(layer, MoELayer))
    return next(ours, None) or MoEConfig()


def tag_experts(model: nn.Module) -> None:
    """fairseq counts parameters with this tag apart, and neither averages nor measures them."""
    for layer in moe_layers(model):
        for parameter in layer.experts.parameters():
            parameter.expert = True  # type: ignore[attr-defined]
