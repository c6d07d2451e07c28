"""A call's statistics, and the auxiliary losses that are made from them.

Every statistic is a sum over tokens, so adding them up over ranks gives those of one process.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from moe_backends.gating import entropies
from moe_backends.records import sum_dtype, widest_dtype
from moe_integrations._checks import check_choice
from moe_integrations.ops.tokens import count
from moe_integrations.routing.record import Routing

_SCALARS = 6


class Sums(NamedTuple):
    """The statistics, which travel as one vector: in fp64 if there is that, for exact counts."""

    tokens: Tensor
    drops: Tensor
    entropy: Tensor
    z: Tensor
    local_losses: Tensor  # For the scopes "rank" and "sequence": the sum of their losses,
    local_scopes: Tensor  # and how many they are.
    counts: Tensor  # [E] assignments before drops.
    load: Tensor  # [E] what the balance loss takes for an expert's load,
    importance: Tensor  # [E] and for its probability.

    def packed(self) -> Tensor:
        fields = [*self]  # torch 2.8 cannot compile a slice of a named tuple.
        # The one wide field promotes the others, which saves a cast of each.
        fields[0] = self.tokens.to(widest_dtype(self.tokens.device))
        return torch.cat([torch.stack(fields[:_SCALARS]), *fields[_SCALARS:]])

    @staticmethod
    def unpack(vector: Tensor) -> "Sums":
        experts = (vector.shape[0] - _SCALARS) // 3
        scalars, *by_expert = vector.split([_SCALARS, experts, experts, experts])
        return Sums(*scalars.unbind(), *by_expert)


@dataclass(frozen=True)
class Balance:
    """A balance loss, and the tokens that it is taken over. docs/routing.md has the formulas."""

    loss: str = "switch"
    scope: str = "global"

    def __post_init__(self) -> None:
        check_choice("balance_loss", self.loss, ["switch", "gshard", "load_importance"])
        check_choice("balance_scope", self.scope, ["global", "rank", "sequence", "step"])
        if (self.loss, self.scope) == ("load_importance", "step"):
            raise ValueError(
                "balance_scope is 'step', which adds up counts; 'load_importance' has none"
            )

    def measure(
        self, routing: Routing, kept: Tensor, mask: Tensor, experts: int, with_z: bool, masked: bool
    ) -> Sums:
        """This rank's sums, from a flat routing, the ids `kept` after drops, and mask [..., S].

        `masked` is False if the mask is all True, which saves passes over the probabilities.
        """
        gates = routing.gates
        if gates is not None and self.loss == "switch" and self.scope in ("global", "step"):
            zero = gates.counts.new_zeros(())
            drops = zero if kept is routing.ids else gates.counts.sum() - (kept >= 0).sum()
            scalars = (mask.sum(), drops, gates.entropy, gates.z if with_z else zero, zero, zero)
            return Sums(*scalars, gates.counts, gates.counts, gates.importance)

        shape = (mask.shape[:-1].numel(), mask.shape[-1]) if mask.ndim else (1, 1)
        real = mask.reshape(shape if self.scope == "sequence" else (1, mask.numel()))

        def by_scope(values: Tensor) -> Tensor:
            values = values.to(sum_dtype(values.dtype)).view(*real.shape, values.shape[1])
            return (values.where(real[..., None], 0) if masked else values).sum(1)

        def counted(ids: Tensor) -> Tensor:
            return count(ids.reshape(real.shape[0], real.shape[1] * ids.shape[1]), experts)

        tokens, counts = real.sum(1), counted(routing.ids)
        entropy = z = local_losses = local_scopes = tokens.new_zeros(())
        load, importance = counts, torch.zeros_like(counts)
        if self.loss == "load_importance":
            if routing.load is None or routing.logits is None:
                raise ValueError(
                    "balance_loss is 'load_importance'; it needs a router with noise > 0"
                )
            load, importance = by_scope(routing.load), by_scope(routing.logits.softmax(1))
        elif routing.probs is not None:
            load = counted(routing.ids[:, :1]) if self.loss == "gshard" else counts
            importance = by_scope(routing.probs)
        if routing.probs is not None:
            entropy = by_scope(entropies(routing.probs.detach())).sum()
        if with_z and routing.logits is not None:
            z = by_scope(routing.logits.logsumexp(1, keepdim=True).square()).sum()
        if self.scope in ("rank", "sequence"):
            local_losses = self.formula(load, importance, tokens).sum()
            local_scopes = (tokens > 0).sum() if self.scope == "sequence" else tokens.new_ones(())

        drops = counts.sum() - (kept >= 0).sum()
        scalars = (tokens.sum(), drops, entropy, z, local_losses, local_scopes)
        return Sums(*scalars, counts.sum(0), load.sum(0), importance.sum(0))

    def losses(self, sums: Sums, earlier_load: Tensor | None) -> tuple[Tensor, Tensor]:
        """The balance loss and the z-loss. `earlier_load` is from the step's other batches."""
        tokens = sums.tokens.detach()  # Counts have no gradient, though their vector has.
        if self.scope in ("rank", "sequence"):
            balance = sums.local_losses / sums.local_scopes.clamp(min=1)
        else:
            load = sums.load if earlier_load is None else sums.load + earlier_load
            balance = self.formula(load, sums.importance, tokens)
        return balance, sums.z / tokens.clamp(min=1)

    def formula(self, load: Tensor, importance: Tensor, tokens: Tensor) -> Tensor:
        """load and importance [..., E], summed over `tokens` [...] -> the loss [...]."""
        if self.loss == "load_importance":
            return (_squared_variation(load) + _squared_variation(importance)) / 2
        load = load.detach()
        overlap = (load * importance).sum(-1)
        return load.shape[-1] * overlap / (load.sum(-1) * tokens).clamp(min=1)


def _squared_variation(values: Tensor) -> Tensor:
    mean = values.mean(-1, keepdim=True)
    variance = (values - mean).square().sum(-1) / max(values.shape[-1] - 1, 1)
    return variance / (mean[..., 0].square() + 1e-10)
