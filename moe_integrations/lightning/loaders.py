"""Makes a loader equally long on all ranks, without repeating a sample."""

import copy
from collections.abc import Iterator
from typing import Any

from lightning.fabric.utilities.data import has_iterable_dataset, sized_len
from torch.utils.data import DistributedSampler

from moe_integrations._toolkit.ranks import from_every_rank, require_same
from moe_integrations._toolkit.training import in_step, lend


class Filler:
    """Marks a batch that only keeps this rank in step. It is unwrapped before any hook sees it."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch


def remove_padding(loader: Any) -> None:
    """A DistributedSampler repeats samples to even out the ranks, which fillers do here."""
    for owner in (loader, getattr(loader, "batch_sampler", None)):
        sampler = getattr(owner, "sampler", None)
        if isinstance(sampler, DistributedSampler) and not sampler.drop_last:
            sampler.total_size = len(sampler.dataset)  # type: ignore[arg-type]
            sampler.num_samples = len(range(sampler.rank, sampler.total_size, sampler.num_replicas))


class EvenLoader:
    """Collective to build. Stands in for `loader`, with the length that it has on the busiest rank.

    If `filled`, a rank that has run dry yields fillers until all have; otherwise it just stops.
    """

    _loader: Any
    _filled: bool
    _lent: Any
    _trusts_length: bool
    rank_lengths: list[int | None]

    def __init__(self, loader: Any, filled: bool) -> None:
        lengths = from_every_rank(sized_len(loader), None)
        has_length = {rank: length is not None for rank, length in enumerate(lengths)}
        require_same("whether the loader has a length", has_length)
        # A stream may be wrong about its length, and a resumed loader starts in the middle.
        may_be_wrong = has_iterable_dataset(loader) or hasattr(loader, "state_dict")
        trusted = None not in lengths and not may_be_wrong
        lent = None
        if filled and trusted and any(lengths) and not all(lengths):
            lent = lend([next(iter(loader))] if len(loader) else None, None)
        vars(self).update(
            _loader=loader, _filled=filled, _lent=lent, _trusts_length=trusted, rank_lengths=lengths
        )

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self._loader)
        if not self._filled:
            return batches
        if self._trusts_length:
            return self._filled_to_length(batches)
        steps = in_step(batches, lambda _: 1, None)
        return (Filler(batch) if is_filler else batch for batch, _, is_filler in steps)

    def _filled_to_length(self, batches: Iterator[Any]) -> Iterator[Any]:
        batch, missing = self._lent, len(self) - len(self._loader)
        for index, fresh in enumerate(batches, 1):
            if missing and index == len(self._loader):
                batch = copy.deepcopy(fresh)  # User code may change a batch in place.
            yield fresh
        for _ in range(missing):
            yield Filler(copy.deepcopy(batch))

    def __len__(self) -> int:
        if None in self.rank_lengths:
            raise TypeError("The loader has no length")
        return max(filter(None, self.rank_lengths), default=0)

    def __getattr__(self, name: str) -> Any:
        if name == "_loader":  # It is missing while a copy is being made.
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._loader, name, value)


class _StatefulEvenLoader(EvenLoader):
    """Lightning looks for these two methods on the class."""

    def state_dict(self) -> Any:
        return self._loader.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._loader.load_state_dict(state)


def evened(loader: Any, filled: bool) -> EvenLoader:
    """Collective. Wraps `loader` in an `EvenLoader`, once."""
    if isinstance(loader, EvenLoader):  # A CombinedLoader keeps the wrappers of an earlier run.
        loader = loader._loader
    return (_StatefulEvenLoader if hasattr(loader, "state_dict") else EvenLoader)(loader, filled)
