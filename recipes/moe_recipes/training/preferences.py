"""Which tokens an expert prefers."""

from collections.abc import Callable

import torch
from torch import Tensor

_SHOWN = 8
_LEAST_SCORE = 2.0  # Chance alone often gives a rare token that much.


def preferred_tokens(
    tokens: Tensor, ids: Tensor, experts: int, text_of: Callable[[int], str]
) -> list[list[tuple[str, float]]]:
    """tokens [T] and their ids [T, k] -> for each expert, (text, share of its occurrences).

    They are ranked by n · log(n / expected), where n counts the token at the expert, and expected
    is that count if routing ignored the token. So a token must be both common and drawn there.
    """
    kinds, kind, occurrences = tokens.unique(return_inverse=True, return_counts=True)
    cells = (ids * len(kinds) + kind[:, None])[ids >= 0]
    counts = cells.bincount(minlength=experts * len(kinds)).view(experts, -1).double()
    expected = counts.sum(1, keepdim=True) * occurrences / len(tokens)
    scores = torch.xlogy(counts, counts / expected.clamp(min=1))
    top = scores.sort(dim=1, descending=True, stable=True)
    preferred = []
    for shares, values, indices in zip(counts / occurrences, *top, strict=True):
        best = indices[values > _LEAST_SCORE][:_SHOWN]
        texts = map(text_of, kinds[best].tolist())
        preferred.append(list(zip(texts, shares[best].round(decimals=3).tolist(), strict=True)))
    return preferred
