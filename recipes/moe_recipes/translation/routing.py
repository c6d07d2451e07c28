"""Counts what the routers did in an epoch of fairseq-train, for a line of its log."""

from typing import Any

import torch
from torch import nn

from moe_integrations import MoE, expert_ranks, routing_stats


class RoutingCounts:
    """A forward hook for the criterion. In training, a layer's statistics cover all ranks."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._owners = model, expert_ranks(model)
        layout = next((m.placement for m in model.modules() if isinstance(m, MoE)), None)
        self._sizes = (layout.expert_parallel, layout.expert_slices) if layout else (1, 1)
        self._counts = {name: torch.zeros_like(owners) for name, owners in self._owners.items()}
        self._by_rank = {name: torch.zeros(self._sizes[0]).long() for name in self._owners}
        self._drops = self._moves = 0

    def __call__(self, *_: object) -> None:
        if not self._model.training:
            return
        self._note_moves()
        for name, stats in routing_stats(self._model).items():
            counts = stats["counts"].cpu()
            self._counts[name] += counts
            self._by_rank[name].index_add_(0, self._owners[name], counts)
            self._drops += int(stats["drops"])

    def _note_moves(self) -> None:
        before, self._owners = self._owners, expert_ranks(self._model)
        self._moves += sum(int((now != before[name]).sum()) for name, now in self._owners.items())

    def figures(self, step: int) -> dict[str, Any]:
        """What `record_of` reads."""
        self._note_moves()
        return {
            "step": step,
            "layers": list(self._counts),
            "layout": self._sizes,
            "counts": [counts.tolist() for counts in self._counts.values()],
            "by_rank": [counts.tolist() for counts in self._by_rank.values()],
            "drops": self._drops,
            "moves": self._moves,
        }
