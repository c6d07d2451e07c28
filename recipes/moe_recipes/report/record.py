"""`record.json`: the course of a run, in a size that does not grow with its length."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from moe_recipes.files import write_text

FILE = "record.json"
FORMAT_VERSION = 2
MAX_WINDOWS = 256
_ARRAYS = ("counts", "by_rank")  # Format 1 has no `by_rank`, and no `moves`.


@dataclass
class Window:
    """Sums over consecutive batches and over all ranks, up to the optimizer step `step`."""

    step: int
    batches: int
    seconds: float
    tokens: int
    loss: float
    drops: int
    counts: np.ndarray  # [layers, experts]: assignments, before drops.
    by_rank: Any = 0  # [layers, expert_parallel]: the same, by the rank that held the expert.
    moves: int = 0  # How many experts changed their rank.

    def __add__(self, later: "Window") -> "Window":
        sums = {name: value + getattr(later, name) for name, value in vars(self).items()}
        return dataclasses.replace(Window(**sums), step=later.step)


@dataclass
class Record:
    layers: list[str] = field(default_factory=list)
    expert_parallel: int = 1  # Of the last part of the run, if it was resumed in another layout.
    expert_slices: int = 1
    width: int = 1  # Steps in a window.
    windows: list[Window] = field(default_factory=list)
    validation: list[tuple[int, float]] = field(default_factory=list)  # (step, loss)
    # By layer and expert: (a token, the share of its occurrences that came to this expert).
    preferences: list[list[list[tuple[str, float]]]] = field(default_factory=list)

    def use_layout(self, expert_parallel: int, expert_slices: int) -> None:
        """Windows of another layout are counted as if this one had held its experts in order."""
        self.expert_parallel, self.expert_slices = expert_parallel, expert_slices
        for window in self.windows:
            shape = len(window.counts), expert_parallel
            if np.shape(window.by_rank) != shape:
                slots = window.counts.shape[-1] // expert_parallel
                window.by_rank = window.counts.reshape(*shape, slots).sum(2)

    def add(self, batch: Window) -> None:
        """When there are too many windows, neighbours merge."""
        self._append(batch)
        while len(self.windows) > MAX_WINDOWS:
            narrow, self.windows, self.width = self.windows, [], 2 * self.width
            for window in narrow:
                self._append(window)

    def _append(self, window: Window) -> None:
        first_step = (window.step - 1) // self.width * self.width + 1
        if self.windows and self.windows[-1].step >= first_step:
            window = self.windows.pop() + window
        self.windows.append(window)

    def to_dict(self) -> dict[str, Any]:
        """Numbers, strings and lists only, for JSON and for a checkpoint."""
        windows = [
            vars(window) | {name: np.asarray(getattr(window, name)).tolist() for name in _ARRAYS}
            for window in self.windows
        ]
        return {"format_version": FORMAT_VERSION, **vars(self), "windows": windows}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Record":
        if (version := stored["format_version"]) not in range(1, FORMAT_VERSION + 1):
            raise ValueError(f"its format is {version}, and this release reads {FORMAT_VERSION}")
        record = cls(**{option.name: stored[option.name] for option in dataclasses.fields(cls)})
        record.windows = [
            Window(**window | {name: np.array(window.get(name, 0)) for name in _ARRAYS})
            for window in stored["windows"]
        ]
        record.use_layout(record.expert_parallel, record.expert_slices)
        return record

    def write(self, folder: Path) -> None:
        write_text(folder / FILE, json.dumps(self.to_dict(), separators=(",", ":")) + "\n")
