"""A step's examples depend only on the seed and the step.

So they are the same on any number of ranks, and a checkpoint needs no more than its step to go on
at the same place in the data.
"""

import random
from collections.abc import Callable, Iterator

from torch.utils.data import DistributedSampler


class StepSampler(DistributedSampler[int]):
    """This rank's share of the `batch_size` examples of `step()`, drawn with replacement."""

    def __init__(self, examples: int, batch_size: int, seed: int, step: Callable[[], int]) -> None:
        super().__init__(range(batch_size), seed=seed)  # type: ignore[arg-type]
        self.examples, self.step = examples, step

    def __iter__(self) -> Iterator[int]:
        self.set_epoch(step := self.step())
        for row in super().__iter__():
            yield random.Random(f"{self.seed} {step} {row}").randrange(self.examples)
