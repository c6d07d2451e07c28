"""Rules that turn scores [T, E] into ids, and the capacity that may then drop some."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moe_backends._torch import exporting
from moe_integrations._checks import check_int
from moe_integrations.ops import tokens as ops
from moe_integrations.ops.tokens import top_k


@dataclass(frozen=True)
class TopK:
    """Each token takes its k best experts, ties to the lower index. The base of all rules."""

    def __call__(self, scores: Tensor, mask: Tensor | None, k: int, backend: str) -> Tensor:
        """scores [T, E], mask [T] -> int64 [T, any width], where -1 is no expert."""
        return top_k(scores, k, backend)

    def reach(self, experts: int) -> int:
        """The largest k that works. Raises if the rule does not fit this many experts."""
        return experts

    def max_assignments(self, tokens: int, experts: int, k: int) -> int | None:
        """A bound on the live ids, for a rule that leaves most of them at -1."""
        return None


@dataclass(frozen=True)
class GroupLimited(TopK):
    """Top-k within the `top_groups` best of `groups` groups of experts, as in DeepSeek-V3.

    A group's score is the sum of its `best_of` largest scores: 2 in DeepSeek-V3, 1 in V2.
    """

    groups: int
    top_groups: int
    best_of: int = 2

    def __post_init__(self) -> None:
        check_int("groups", self.groups)
        check_int("top_groups", self.top_groups, 1, self.groups)
        check_int("best_of", self.best_of)

    def __call__(self, scores: Tensor, mask: Tensor | None, k: int, backend: str) -> Tensor:
        grouped = scores.unflatten(1, (self.groups, scores.shape[1] // self.groups))
        group_scores = grouped.topk(self.best_of, dim=2).values.sum(2)
        chosen = top_k(group_scores, self.top_groups, backend)
        penalty = torch.full_like(group_scores, -torch.inf).scatter(1, chosen, 0.0)
        return top_k((grouped + penalty[..., None]).flatten(1), k, backend)

    def reach(self, experts: int) -> int:
        if experts % self.groups:
            raise ValueError(f"groups is {self.groups}; it must divide the {experts} experts")
        check_int("best_of", self.best_of, 1, experts // self.groups)
        return self.top_groups * experts // self.groups


@dataclass(frozen=True)
class ExpertChoice(TopK):
    """Each expert takes its ⌈k · T / E⌉ best of this rank's T real tokens, ties to the earlier.

    It is not causal: a token's experts depend on the tokens after it.
    """

    def __call__(self, scores: Tensor, mask: Tensor | None, k: int, backend: str) -> Tensor:
        tokens, experts = scores.shape
        real: Tensor | int = tokens
        if mask is not None:
            scores, real = scores.where(mask[:, None], -torch.inf), mask.sum()
        # Export would freeze whether the quota is 1, so an exported program ranks every token.
        ranked = tokens if exporting() else _quota(tokens, experts, k)
        best = top_k(scores.T, ranked, backend)
        taken = torch.arange(best.shape[1], device=best.device) * experts < k * real
        own_id = torch.arange(experts, device=best.device)[:, None].where(taken, -1)
        return best.new_full((experts, tokens), -1).scatter(1, best, own_id).T

    def max_assignments(self, tokens: int, experts: int, k: int) -> int:
        return experts * _quota(tokens, experts, k)


def _quota(tokens: int, experts: int, k: int) -> int:
    return (k * tokens + experts - 1) // experts


def capacity(factor: float, k: int, tokens: Tensor, experts: int) -> Tensor:
    """⌈|factor| · k · tokens / experts⌉. Nothing is padded, so the sign has no effect."""
    # It counts in millionths, because in floating point 1.1 · 10 is above 11 and would give 12.
    millionths, divisor = max(int(min(abs(factor), experts) * 10**6 + 1e-3), 1), experts * 10**6
    return (tokens * (k * millionths) + (divisor - 1)) // divisor


def seats(ids: Tensor, experts: int, priority: Tensor | None, backend: str) -> Tensor:
    """ids [T, k] -> [T, k]: each assignment's place in its expert's queue, from 0.

    All first choices come before any second. Among equals, tokens queue by descending
    `priority [T]`, or else by position. The seat of an id of -1 means nothing.
    """
    if priority is None:
        return ops.seats(ids, experts, backend)
    queue = top_k(priority[None], ids.shape[0], backend)[0]
    queued = ops.seats(ids[queue], experts, backend)
    return torch.zeros_like(queued).index_put((queue,), queued)
