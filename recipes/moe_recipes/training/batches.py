"""A step's examples depend only on the seed and the step.

So they are the same on any number of ranks, and a checkpoint needs no more than its step to go on
at the same place in the data.
"""

import functools
import random
from collections.abc import Callable, Iterator

from torch.utils.data import DistributedSampler


class StepSampler(DistributedSampler[int]):
    """This rank's share of the `batch_size` examples of `step()`, drawn with replacement."""

    def __init__(self, examples: int, batch_size: int, seed: int, step: Callable[[], int]) -> None:
        super().__init__(range(batch_size), seed=seed)  # type: ignore[arg-type]
        self.examples, self.batch_size, self.step = examples, batch_size, step

    def __iter__(self) -> Iterator[int]:
        self.set_epoch(step := self.step())
        examples = self.of_step(step)
        return (examples[row] for row in super().__iter__())

    def of_step(self, step: int) -> list[int]:
        """Those of all ranks."""
        seeds = (f"{self.seed} {step} {row}" for row in range(self.batch_size))
        return [random.Random(seed).randrange(self.examples) for seed in seeds]


class EpochSampler(StepSampler):
    """Takes every example once in each epoch, in a new order. A step may span two epochs."""

    def of_step(self, step: int) -> list[int]:
        first = step * self.batch_size
        places = (divmod(place, self.examples) for place in range(first, first + self.batch_size))
        return [_order(self.examples, self.seed, epoch)[index] for epoch, index in places]


@functools.lru_cache(2)
def _order(examples: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed} {epoch}").sample(range(examples), examples)
