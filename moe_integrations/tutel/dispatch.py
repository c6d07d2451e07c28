"""Tutel's rounding of the capacity, and its low-level routing and dispatch functions."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from moe_integrations._checks import check_choice, check_int, check_number
from moe_integrations._toolkit import layers as toolkit
from moe_integrations._toolkit.layers import Balance, Routing, chance_of_choice, seats
from moe_integrations.tutel.net import simple_all_reduce

__all__ = [
    "TutelMoeFastDispatcher",
    "extract_critical",
    "fast_cumsum_sub_one",
    "fast_decode",
    "fast_dispatcher",
    "fast_encode",
    "get_dispatch_count",
    "get_reversed_sample_ids",
    "gshard_loss",
    "load_importance_loss",
    "torch_cumsum_sub_one",
]


class Critical(NamedTuple):
    """A routing, in the order of Tutel's tuple. Each list has a [T] tensor for each choice."""

    num_global_experts: int
    indices: list[Tensor]
    locations: list[Tensor]
    gates: list[Tensor]
    capacity: int
    counts: Tensor


def seat_limit(factor: float, k: int, tokens: int, experts: int, alignment: int) -> int:
    """k · ⌊|factor| · ⌈tokens / experts⌉⌋, at least 1, rounded up to `alignment`."""
    limit = max(k * int(abs(factor) * math.ceil(tokens / experts)), 1)
    return math.ceil(limit / alignment) * alignment


def most_over(group: ProcessGroup | None, value: int, device: torch.device) -> int:
    """Collective."""
    return int(simple_all_reduce(torch.tensor(value, device=device), group, ReduceOp.MAX))


def local_loss(kind: str, routing: Routing, experts: int) -> Tensor:
    """This rank's own differentiable balance loss."""
    balance, ids = Balance(kind, "rank"), routing.ids
    return balance.measure(routing, ids, None, ids.shape[:1], experts, False).local_losses


def gshard_loss(scores: Tensor, ids: Tensor) -> Tensor:
    """scores [T, E], ids [T, k] -> E · Σ (mean score) · (share of first choices)."""
    return local_loss("gshard", Routing(ids.long(), scores, scores), scores.shape[1])


def load_importance_loss(
    scores_wo_noise: Tensor, topk_logits: Tensor, num_global_experts: int, gate_noise: float
) -> Tensor:
    """scores [T, E], and the noisy logits [T, k] of the chosen experts -> Tutel's other loss."""
    check_number("gate_noise", gate_noise, 1e-30)
    scores, last = scores_wo_noise.float(), topk_logits[:, -1:].float()
    load = chance_of_choice(scores, last, 1, gate_noise / num_global_experts)
    return Balance("load_importance", "rank").formula(load.sum(0), scores.sum(0), len(scores))


def extract_critical(
    scores: Tensor,
    top_k: int,
    loss_fn: Callable[[Tensor, Tensor], Tensor] | None = gshard_loss,
    capacity_factor: float = 1.0,
    batch_prioritized_routing: bool = False,
    normalize_gate: bool = True,
    alignment: int = 1,
    group: ProcessGroup | None = None,
    inequivalent_tokens: bool = False,
) -> tuple[Critical, Tensor | None]:
    """scores [T, E] -> (a routing for `fast_encode` and `fast_decode`, the loss).

    A collective if the factor is not positive, or with `inequivalent_tokens`.
    """
    check_int("top_k", top_k)
    check_int("alignment", alignment)
    check_number("capacity_factor", capacity_factor)
    (tokens, experts), k = scores.shape, min(top_k, scores.shape[1])
    ids, weights = toolkit.route(scores, k, normalize=normalize_gate and k > 1)
    places = seats(ids, experts, scores.amax(1) if batch_prioritized_routing else None, "auto")
    counts = toolkit.count(ids.view(1, -1), experts)[0]
    if inequivalent_tokens:
        tokens = most_over(group, tokens, scores.device)
    capacity = seat_limit(capacity_factor, k, tokens, experts, alignment)
    if capacity_factor <= 0:
        needed = seat_limit(1, 1, most_over(group, int(counts.max()), scores.device), 1, alignment)
        capacity = min(capacity, needed) if capacity_factor else needed
    lists = [list(columns.unbind(1)) for columns in (ids.int(), places.int(), weights)]
    critical = Critical(experts, lists[0], lists[1], lists[2], capacity, counts)
    return critical, None if loss_fn is None else loss_fn(scores, ids)


class TutelMoeFastDispatcher:
    """Moves tokens [T, D] to and from a padded buffer [E · capacity, D]."""

    def __init__(
        self, num_global_experts: int, capacity: int, model_dim: int, dispatch_dtype: torch.dtype
    ) -> None:
        self.num_global_experts, self.capacity = int(num_global_experts), int(capacity)
        self.model_dim, self.dtype = int(model_dim), dispatch_dtype

    def update(
        self,
        indices_: Sequence[Tensor],
        locations_: Sequence[Tensor],
        gates_: Sequence[Tensor],
        capacity: int | None = None,
        is_postscore: bool = True,
    ) -> None:
        """Each sequence has a [T] tensor for each choice: the expert, the seat and the weight."""
        self.capacity, self.is_postscore = int(capacity or self.capacity), is_postscore
        ids, places, self._weights = (
            torch.stack([choice.flatten() for choice in choices], dim=1)
            for choices in (indices_, locations_, gates_)
        )
        seated = (ids >= 0) & (places >= 0) & (places < self.capacity)
        # Each seat is a group of its own, so the plan's rows are in the buffer's order.
        seat_ids = (ids.long() * self.capacity + places).where(seated, -1)
        seat_count = self.num_global_experts * self.capacity
        seat_ids = toolkit.checked_ids(seat_ids, seat_count, "indices_ × capacity + locations_")
        self._plan = toolkit.without_spare_rows(toolkit.sort(seat_ids, seat_count, None, "auto"))
        self._seat_of_row = seat_ids.flatten()[self._plan.order]

    def encode(self, data: Tensor) -> Tensor:
        rows = toolkit.gather(data.reshape(-1, self.model_dim), self._plan, "auto")
        if not self.is_postscore:
            rows = rows * self._weights.flatten()[self._plan.order, None]
        buffer = rows.new_zeros(self.num_global_experts * self.capacity, self.model_dim)
        return buffer.index_add(0, self._seat_of_row, rows).to(self.dtype)

    def decode(self, data: Tensor) -> Tensor:
        rows = data.reshape(self.num_global_experts * self.capacity, -1)[self._seat_of_row]
        weights = self._weights if self.is_postscore else None
        return toolkit.combine(rows, self._plan, weights).to(self.dtype)


fast_dispatcher = TutelMoeFastDispatcher


def _dispatcher(data: Tensor, critical: Critical, is_postscore: bool) -> TutelMoeFastDispatcher:
    experts, indices, locations, gates, capacity = critical[:5]
    dispatcher = TutelMoeFastDispatcher(experts, capacity, data.shape[-1], data.dtype)
    dispatcher.update(indices, locations, gates, is_postscore=is_postscore)
    return dispatcher


def fast_encode(data: Tensor, critial_data: Critical, is_postscore: bool = True) -> Tensor:
    """[T, D] -> [E, capacity, D]. The second argument is spelled as Tutel spells it."""
    encoded = _dispatcher(data, critial_data, is_postscore).encode(data)
    return encoded.view(critial_data[0], -1, data.shape[-1])


def fast_decode(data: Tensor, critial_data: Critical, is_postscore: bool = True) -> Tensor:
    """[E, capacity, D] -> [T, D]"""
    return _dispatcher(data, critial_data, is_postscore).decode(data)


def get_dispatch_count(critial_data: Critical) -> Tensor:
    return critial_data[-1]


def get_reversed_sample_ids(critial_data: Critical, return_id_type: str = "sample_id") -> Tensor:
    """int32 [E, capacity]: each seat's token or, with "top_id", which choice it is; -1 if empty."""
    check_choice("return_id_type", return_id_type, ["sample_id", "top_id"])
    experts, indices, locations, _, capacity = critial_data[:5]
    ids, places = torch.stack(indices).long(), torch.stack(locations).long()
    choice, token = seated = torch.nonzero((ids >= 0) & (places < capacity), as_tuple=True)
    found = token if return_id_type == "sample_id" else choice
    return (
        ids.new_full((experts, capacity), -1).index_put((ids[seated], places[seated]), found).int()
    )


def fast_cumsum_sub_one(data: Tensor, dim: int = 0) -> Tensor:
    return data.cumsum(dim) - 1


torch_cumsum_sub_one = fast_cumsum_sub_one
