"""Small numbers by which ranks tell whether they hold the same weights."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from moe_integrations.collectives.dtensors import is_dtensor, local
from moe_integrations.collectives.groups import from_every_rank
from moe_integrations.parallel.tensors import held_experts

_PIECE = 2**20  # A sum copies its terms to int64, so a tensor goes in pieces.
_FEWEST_PIECES = 4  # A single sum would now and then be the same for different weights.
_INTEGERS = {1: torch.uint8, 2: torch.int16}


def fingerprints(tensors: Iterable[Tensor]) -> list[int]:
    """A hash of the bits that this rank holds of each tensor. It waits for the device."""
    return [hash(tuple(sums.tolist())) for sums in list(map(_sums, tensors))]


def find_wrong_weight(model: nn.Module, with_experts: bool) -> str | None:
    """Collective. Describes a parameter whose copies differ, or whose experts are all the same."""
    held, own = held_experts(model), {}
    for name, p in model.named_parameters():
        if not is_dtensor(p) and p.numel() and (with_experts or id(p) not in held):
            # Zeros have no fingerprint, since a bias may well be zero in every expert.
            shard = held[id(p)].shard.marker if id(p) in held else None
            own[name] = shard, fingerprints([p])[0] if p.any() else None
    found: dict[str, set[Any]] = defaultdict(set)
    for theirs in from_every_rank(own, None):
        for name, pair in theirs.items():
            found[name].add(pair)
    for name, pairs in found.items():
        shards, prints = map(set, zip(*pairs, strict=True))
        if len(pairs) > len(shards):
            return f"{name} differs between ranks that should hold copies"
        if len(shards) > 1 and len(prints) == 1 and None not in prints:
            return f"{name} is the same on ranks that should hold different experts"
    return None


def _sums(tensor: Tensor) -> Tensor:
    bits = local(tensor).flatten().view(_INTEGERS.get(tensor.element_size(), torch.int32))
    pieces = bits.tensor_split(max(len(bits) // _PIECE, _FEWEST_PIECES))
    return torch.stack([piece.sum() for piece in pieces])
