"""LoRA on experts. An update stays two thin factors, so w + b · a is never built."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moe_backends.quantized import Quantized
from moe_integrations.experts.expert_map import Shard, ShardSpec
from moe_integrations.ops.grouped import grouped_mm
from moe_integrations.ops.quantized import quantized_mm


class LowRank(NamedTuple):
    """The update b · a of a stack of matrices [E, rows, columns]."""

    b: Tensor  # [E, rows, r]
    a: Tensor  # [E, r, columns]

    @staticmethod
    def sum_of(updates: Sequence["LowRank"]) -> "LowRank":
        """Its rank is the sum of theirs."""
        if len(updates) == 1:
            return updates[0]
        return LowRank(torch.cat([u.b for u in updates], 2), torch.cat([u.a for u in updates], 1))

    def transposed(self) -> "LowRank":
        return LowRank(self.a.mT, self.b.mT)

    def of_shard(self, shard: Shard, spec: ShardSpec) -> "LowRank":
        """The update of what `shard` holds of a stack that `spec` cuts."""
        experts = torch.tensor(shard.experts, device="cpu").to(self.a.device, non_blocking=True)
        factors = [factor.index_select(0, experts) for factor in self]
        if shard.slices > 1 and (dim := spec.sliced_dim) is not None:
            cut = ShardSpec(tuple(factors[dim - 1].shape), dim, spec.halves)
            in_slots = shard._replace(experts=range(len(experts)))
            factors[dim - 1] = cut.take(factors[dim - 1], in_slots)
        return LowRank(*factors)


Updates = Mapping[str, LowRank]  # Of "w_in", "w_out" or both, which are [E, out, in].


def updated_mm(
    rows: Tensor,
    w: Tensor | Quantized,
    update: LowRank | None,
    offsets: Tensor,
    bias: Tensor | None,
    backend: str,
) -> Tensor:
    """`grouped_mm` with w + `update`: rows [N, in], w [E, out, in] -> [N, out]."""
    if isinstance(w, Quantized):
        y = quantized_mm(rows, w, offsets, bias, backend)
    else:
        y = grouped_mm(rows, w, offsets, bias, backend)
    if update is None:
        return y
    b, a = (factor.to(rows) for factor in update)  # Experts on the host may have them elsewhere.
    return y + grouped_mm(grouped_mm(rows, a, offsets, None, backend), b, offsets, None, backend)
