"""A run's folder, as the report reads it. A load of 1 is an even share of the assignments."""

import functools
import json
import operator
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from moe_recipes.config import dotted
from moe_recipes.report.record import FILE, Record, Window

_SUMMARY = "summary.json"


@dataclass
class Run:
    name: str
    summary: dict[str, Any]  # Empty until the run has finished.
    record: Record
    is_survey: bool = False  # A pretrained model has read a text. There are no steps.

    def series(self, name: str) -> np.ndarray:
        """One field of every window."""
        return np.array([getattr(window, name) for window in self.record.windows])

    @property
    def is_routed(self) -> bool:
        return bool(self.record.windows and self.record.layers)

    @property
    def ending(self) -> Window:
        """The last tenth of the windows, as one."""
        windows = self.record.windows
        return functools.reduce(operator.add, windows[len(windows) * 9 // 10 :])


def load_of(counts: np.ndarray) -> np.ndarray:
    """[..., n] -> the same, with a mean of 1 along n."""
    return counts * counts.shape[-1] / counts.sum(-1, keepdims=True).clip(min=1)


def differing_options(runs: Sequence[Run]) -> list[list[str]]:
    """Each run's "key=value", for the options that the finished runs all have and disagree on."""
    configs = [run.summary.get("config") for run in runs]
    options = [
        dotted(config) | {"seed": config.get("seed")} if config else {} for config in configs
    ]
    known = [own for own in options if own]
    shared = [key for own in known[:1] for key in own if all(key in other for other in known)]
    differing = [key for key in shared if any(own[key] != known[0][key] for own in known)]
    return [[f"{key}={own[key]}" for key in differing if own] for own in options]


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Each is named by as much of its path as tells it from the others."""
    paths = {Path(os.path.abspath(run)): run for folder in folders for run in _runs_in(folder)}
    common = os.path.commonpath([path.parent for path in paths])
    return [_read_run(folder, str(path.relative_to(common))) for path, folder in paths.items()]


def _runs_in(folder: Path) -> list[Path]:
    """The folder, or else the runs right below it, as a multirun leaves them."""
    if _is_run(folder):
        return [folder]
    if runs := [*filter(_is_run, folder.glob("*"))]:
        return sorted(runs, key=lambda run: run.name.zfill(9))
    raise ValueError(
        f"{str(folder)!r} has no {_SUMMARY} or {FILE}; give the output_dir of moe-train, or for "
        "a pretrained model --text"
    )


def _is_run(folder: Path) -> bool:
    return (folder / _SUMMARY).is_file() or (folder / FILE).is_file()


def _read_run(folder: Path, name: str) -> Run:
    summary, record = _read(folder / _SUMMARY, _summary), _read(folder / FILE, Record.from_dict)
    return Run(name, summary or {}, record or Record())


def _summary(stored: Any) -> dict[str, Any]:
    if not isinstance(stored, dict) or not isinstance(stored.get("config", {}), dict):
        raise ValueError("it is not a summary of moe-train")
    return stored


def _read(path: Path, build: Callable[[Any], Any]) -> Any:
    if not path.is_file():
        return None
    try:
        return build(json.loads(path.read_bytes()))
    except KeyError as error:
        raise ValueError(f"cannot read {str(path)!r}: it has no {error}") from error
    except (ValueError, TypeError) as error:
        raise ValueError(f"cannot read {str(path)!r}: {error}") from error
