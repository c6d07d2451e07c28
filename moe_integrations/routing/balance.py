"""A call's statistics, and the auxiliary losses that are made from them.

Every statistic is a sum over tokens, so adding them up over ranks gives those of one process.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_backends.gating import entropies
from moe_backends.records import as_dtype, sum_dtype, widest_dtype
from moe_integrations._checks import check_choice
from moe_integrations.ops.tokens import count
from moe_integrations.routing.record import Routing

_SCALARS = 6
Scalar = Any  # A tensor [], or an int.


class Sums(NamedTuple):
    """The statistics. To save operators, `tokens` may be an int, and another scalar the int 0."""

    tokens: Scalar
    drops: Scalar
    entropy: Scalar
    z: Scalar
    local_losses: Scalar  # With the scope "rank" or "sequence": the sum of the scopes' losses.
    local_scopes: Scalar  # How many such scopes there are.
    counts: Tensor  # [E]: the assignments, before drops.
    load: Tensor  # [E]: what the balance loss takes as an expert's load.
    importance: Tensor  # [E]: what it takes as an expert's probability.

    def detached(self) -> "Sums":
        return Sums(*[s.detach() if isinstance(s, Tensor) and s.requires_grad else s for s in self])

    def packed(self) -> Tensor:
        """As one vector. It is in fp64 where the device has that, so that counts stay exact."""
        fields = [*self]  # torch 2.8 cannot compile a slice of a named tuple.
        zero = self.counts.new_zeros((), dtype=widest_dtype(self.counts.device))
        # The one wide field promotes the others, which saves a cast of each.
        rest = [s if isinstance(s, Tensor) else zero for s in fields[1:_SCALARS]]
        scalars = [zero + self.tokens, *rest]
        return torch.cat([*[scalar[None] for scalar in scalars], *fields[_SCALARS:]])

    def over_ranks(self, totals: Tensor, ranks: int, copies: int) -> "Sums":
        """The packed `totals` of all ranks, of which every `copies` hold the same tokens.

        They get the gradient that a mean over ranks, as DDP takes it, makes exact.
        """
        totals = totals if copies == 1 else totals / copies
        return Sums(
            *(
                _TotalOf.apply(own, total, ranks // copies)
                if isinstance(own, Tensor) and own.requires_grad
                else total
                for total, own in zip(Sums.unpack(totals), self, strict=True)
            )
        )

    @staticmethod
    def length(experts: int) -> int:
        """Of the packed vector."""
        return _SCALARS + 3 * experts

    @staticmethod
    def unpack(vector: Tensor) -> "Sums":
        experts = (vector.shape[0] - _SCALARS) // 3
        scalars, *by_expert = vector.split([_SCALARS, experts, experts, experts])
        return Sums(*scalars.unbind(), *by_expert)


class _TotalOf(torch.autograd.Function):
    """Returns `total`, and gives its gradient, times `ranks`, to this rank's own term."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, total: Tensor, ranks: int) -> Tensor:
        ctx.ranks = ranks
        return total.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad * ctx.ranks, None, None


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
        self,
        routing: Routing,
        kept: Tensor,
        mask: Tensor | None,
        shape: torch.Size,
        experts: int,
        with_z: bool,
    ) -> Sums:
        """This rank's sums, from a flat routing and the ids `kept` after drops.

        The tokens have `shape` [..., S], and so has their mask.
        """
        gates = routing.gates
        if gates is not None and self.loss == "switch" and self.scope in ("global", "step"):
            tokens = kept.shape[0] if mask is None else mask.sum()
            drops = 0 if kept is routing.ids else gates.counts.sum() - (kept >= 0).sum()
            known = (tokens, drops, gates.entropy, gates.z if with_z else 0, 0, 0)
            return Sums(*known, gates.counts, gates.counts, gates.importance)

        real = kept.new_ones(shape, dtype=torch.bool) if mask is None else mask
        sequences = (real.shape[:-1].numel(), real.shape[-1]) if real.ndim else (1, 1)
        real = real.reshape(sequences if self.scope == "sequence" else (1, real.numel()))

        def by_scope(values: Tensor) -> Tensor:
            values = values.to(sum_dtype(values.dtype)).view(*real.shape, values.shape[1])
            return (values if mask is None else values.where(real[..., None], 0)).sum(1)

        def counted(ids: Tensor) -> Tensor:
            return count(ids.reshape(real.shape[0], real.shape[1] * ids.shape[1]), experts)

        tokens, counts = real.sum(1), counted(routing.ids)
        entropy = z = local_losses = local_scopes = tokens.new_zeros(())
        load, importance = counts, torch.zeros_like(counts, dtype=torch.float32)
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

    def of_sums(self, sums: Sums, earlier_load: Tensor | None, weight: float = 1.0) -> Tensor:
        """`weight` × the balance loss. `earlier_load` is from the step's other batches."""
        if self.scope in ("rank", "sequence"):
            return weight * _mean(sums.local_losses, sums.local_scopes)
        load = sums.load if earlier_load is None else sums.load + earlier_load
        return self.formula(load, sums.importance, sums.tokens, weight)

    def formula(
        self, load: Tensor, importance: Tensor, tokens: Scalar, weight: float = 1.0
    ) -> Tensor:
        """load and importance [..., E], summed over `tokens` [...] -> `weight` × the loss [...]."""
        if self.loss == "load_importance":
            return (_squared_variation(load) + _squared_variation(importance)) * (weight / 2)
        # The factors that have no gradient come first, which keeps the graph short.
        load = as_dtype(load.detach(), importance.dtype)
        tokens = tokens.detach()[..., None] if isinstance(tokens, Tensor) else tokens
        total = (load.sum(-1, keepdim=True) * tokens).clamp(min=1)
        slopes = load * (weight * load.shape[-1]) / total
        return (slopes * importance).sum(-1)


def z_loss(sums: Sums) -> Tensor:
    return _mean(sums.z, sums.tokens)


def _mean(total: Tensor, count: Scalar) -> Tensor:
    """0 if `count` is 0. It is detached, because one unpacked from a vector has a gradient."""
    if isinstance(count, Tensor):
        return total / count.detach().clamp(min=1)
    return total / max(count, 1)


def _squared_variation(values: Tensor) -> Tensor:
    mean = values.mean(-1, keepdim=True)
    variance = (values - mean).square().sum(-1) / max(values.shape[-1] - 1, 1)
    return variance / (mean[..., 0].square() + 1e-10)
