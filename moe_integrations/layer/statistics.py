"""What a layer remembers of its routing: the last call, and the counts of an optimizer step."""

import warnings
from typing import NamedTuple

from torch import Tensor

from moe_integrations.routing.balance import Sums

CALLS_WITHOUT_A_STEP = 1000  # After so many, the user has forgotten `balance_on_step`.


class LastCall(NamedTuple):
    sums: Sums  # They have no graph.
    earlier_load: Tensor | None  # What its balance loss counted of the step's earlier calls.


class StepCounts:
    """Each router's packed sums since the last optimizer step."""

    def __init__(self) -> None:
        self.sums: dict[int, Tensor] = {}
        self._before_this_pass: dict[int, Tensor] = {}
        self._calls = 0

    def add(self, router: int, sums: Tensor) -> None:
        self.sums[router] = self.sums.get(router, 0) + sums
        self._calls += 1
        if self._calls == CALLS_WITHOUT_A_STEP:
            warnings.warn(
                "An MoE layer balances by optimizer step, but has seen none in "
                f"{CALLS_WITHOUT_A_STEP} calls. Call balance_on_step(model, optimizer) once.",
                stacklevel=2,
            )

    def earlier(self, router: int, like: Tensor) -> Tensor:
        """The sums as the last backward pass left them, so that a recomputed call sees the same."""
        return self._before_this_pass.get(router, like.new_zeros(like.shape))

    def end_backward(self) -> None:
        self._before_this_pass = dict(self.sums)

    def end_step(self) -> dict[int, Tensor]:
        sums, self.sums, self._before_this_pass, self._calls = self.sums, {}, {}, 0
        return sums
