"""The function that transformers calls for its experts, and the layer behind it once sharded."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from moe_backends import Plan
from moe_backends._torch import child, in_reentrant_first_pass, in_transform
from moe_backends.records import as_dtype
from moe_integrations._toolkit.layers import (
    Exchange,
    ShardableLayer,
    ShardSpec,
    active_updates,
    autocast,
    keep_own_shard,
    mark_shard,
    sort,
    where_experts_are,
)
from moe_integrations._toolkit.ranks import Slices
from moe_integrations._toolkit.training import GradientSync
from moe_integrations.huggingface.experts import compute, parameters_of, slicing_of
from moe_integrations.huggingface.last_call import remember, tally

IMPLEMENTATION = "moe_integrations"
ADAPTERS_IN_CALL = "adapters_in_call"  # On experts: the wrappers that a call has come through.


def experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """[T, D], ids and weights [T, k] -> [T, D]. A collective if the experts are sharded."""
    x, layer = autocast(hidden_states), layer_of(experts)
    count = experts.down_proj.shape[0] if layer is None else layer.num_experts
    ids = top_k_index.long().masked_fill(top_k_index >= count, -1)  # Their "no expert" is E.
    if layer is None:
        remember(experts, ids)
        updates = active_updates(vars(experts).get(ADAPTERS_IN_CALL, ()))

        def run(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            return compute(experts, x, sort(ids, count, None, "auto"), weights, updates)

        y = where_experts_are(experts, run, x, ids, top_k_weights)
    else:
        y = layer(x, ids, top_k_weights)
    return as_dtype(y, hidden_states.dtype)


def layer_of(experts: nn.Module) -> "ExpertsLayer | None":
    return child(experts, "moe_layer")


class ExpertsLayer(ShardableLayer):
    """Reaches the experts of all ranks.

    It is a child of the module whose experts it runs, and registers nothing, so that the model's
    classes and parameter names stay as they are.
    """

    adapters: list[Any] = []  # PEFT's wrappers round `experts`.  # noqa: RUF012
    name_suffix = ".moe_layer"
    ran_reentrant = False  # Its last call had no graph, and nor had its router's.
    runs_on_all_ranks = True  # In each pass, so that they can add up their statistics.

    def __init__(self, experts: nn.Module) -> None:
        count, _, model_dim = parameters_of(experts).w_in.shape
        super().__init__(model_dim, count, False, "auto")
        vars(self)["experts"] = experts
        self.adapters = []
        self._slicing = slicing_of(experts, count)

    def routing_group(self) -> int:
        config: Any = self.experts.config
        groups = getattr(config, "n_group", None) or 1
        return (
            self.num_experts // groups if (getattr(config, "topk_group", None) or 1) < groups else 1
        )

    def slicing(self) -> tuple[int, dict[str, ShardSpec]] | None:
        return self._slicing

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """Those of `experts`, as if it were a child."""
        if recurse:
            yield from self.experts.named_parameters(prefix, recurse, remove_duplicate)

    def expert_tensors(self) -> dict[str, Tensor]:
        return {name: t for name, t in super().expert_tensors().items() if t.ndim > 1}

    def common_parameters(self) -> list[nn.Parameter]:
        return self._common_norm() + super().common_parameters()

    def _common_norm(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.ndim == 1]

    def connect(self, exchange: Exchange, specs: dict[str, ShardSpec]) -> None:
        super().connect(exchange, specs)
        exchange.handshake.make_room(1 + self.num_experts)
        self.experts.register_forward_pre_hook(_require_our_implementation)
        self.experts.register_state_dict_post_hook(_mark_shard)
        self.experts.register_load_state_dict_pre_hook(_keep_own_part)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        ids = ids.new_full(ids.shape, -1) if self.idle else ids
        return self.uncompiled_if_sharded(self._mix)(x, ids, weights)

    def _mix(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        self.ran_reentrant = self.placement is not None and in_reentrant_first_pass()
        trains = torch.is_grad_enabled() or self.ran_reentrant
        if self.exchange is None or in_transform() or not (trains and self.runs_on_all_ranks):
            remember(self.experts, ids)
            return self.mix(x, ids, weights)
        y, totals, _ = self.exchange(self, x, ids, weights, sums=tally(ids, self.num_experts))
        remember(self.experts, ids, totals)
        return y

    def run_experts(
        self, x: Tensor, ids: Tensor, weights: Tensor, rows: int | None, slices: Slices | None
    ) -> Tensor:
        run = functools.partial(super().run_experts, rows=rows, slices=slices)
        return where_experts_are(self.experts, run, x, ids, weights)

    def _run_other_experts(
        self, x: Tensor, plan: Plan, weights: Tensor, slices: Slices | None
    ) -> Tensor:
        scale = GradientSync.common_scale(self.placement) if self._common_norm() else 1
        updates = active_updates(self.adapters, self, slices)
        return compute(self.experts, x, plan, weights, updates, slices, scale)


def _require_our_implementation(experts: Any, _: object) -> None:
    if (name := experts.config._experts_implementation) != IMPLEMENTATION:
        raise ValueError(
            f"experts_implementation is {name!r}; sharded experts need {IMPLEMENTATION!r}"
        )


def _mark_shard(experts: Any, *arguments: Any) -> None:
    mark_shard(experts.moe_layer, *arguments)


def _keep_own_part(experts: Any, *arguments: Any) -> None:
    keep_own_shard(experts.moe_layer, *arguments, within="")
