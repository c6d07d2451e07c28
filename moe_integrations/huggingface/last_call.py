"""What an experts module of transformers remembers of its last call."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from moe_backends._torch import in_backward, in_transform
from moe_backends.records import widest_dtype
from moe_integrations._toolkit.layers import count


class LastCall(NamedTuple):
    ids: Tensor  # [T, k], of this rank. They are counted only when somebody asks.
    totals: Tensor | None  # The `tally` of all ranks, if they have added theirs up.

    def tokens_and_counts(self, num_experts: int) -> tuple[Tensor, Tensor]:
        totals = tally(self.ids, num_experts) if self.totals is None else self.totals
        totals = totals.round().long()
        return totals[0], totals[1:]


def tally(ids: Tensor, num_experts: int) -> Tensor:
    """ids [T, k] -> [1 + E]: the tokens that have an expert, then each expert's assignments."""
    counts = count(ids.reshape(1, ids.numel()), num_experts)[0]
    return torch.cat([(ids >= 0).any(-1).sum()[None], counts]).to(widest_dtype(ids.device))


def remember(experts: nn.Module, ids: Tensor, totals: Tensor | None = None) -> None:
    """Unless the call is only repeated, or its tensors must not outlive it."""
    if not (torch.compiler.is_compiling() or in_backward() or in_transform()):
        vars(experts)["last_call"] = LastCall(ids, totals)


def last_call_of(experts: nn.Module) -> LastCall | None:
    return vars(experts).get("last_call")
