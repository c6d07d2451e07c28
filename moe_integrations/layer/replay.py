"""Hands one layer the ids of its recorded calls, in order."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moe_backends._torch import in_backward, in_reentrant_first_pass
from moe_integrations.ops.tokens import checked_ids


class Replay:
    """Each call returns the next ids. One that activation checkpointing repeats gets its own."""

    def __init__(self, name: str, calls: Sequence[Tensor], num_experts: int) -> None:
        for ids in calls:
            if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_floating_point():
                raise ValueError(f"replay[{name!r}] must be a list of integer tensors [T, k]")
        self.name, self.waiting = name, [checked_ids(ids.long(), num_experts) for ids in calls]
        self._with_graph: list[Tensor] = []  # Of the calls since the last repetition.
        self._repeated: Tensor | None = None

    def __call__(self) -> Tensor:
        if in_backward():
            self._repeated = self._with_graph.pop() if self._with_graph else self._repeated
            if self._with_graph or self._repeated is None:
                raise ValueError(
                    "Under activation checkpointing, each replayed call needs its backward pass "
                    "before the next call, inside the same record_routing"
                )
            return self._repeated
        if not self.waiting:
            raise ValueError(f"{self.name!r} is called more often than replay has ids for it")
        ids = self.waiting.pop(0)
        if torch.is_grad_enabled() or in_reentrant_first_pass():
            self._with_graph.append(ids)
        return ids
