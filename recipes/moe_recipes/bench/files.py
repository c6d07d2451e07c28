"""bench.json, which holds the results of one run."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from moe_recipes.bench.results import Case, ModelCase, Result, Timing
from moe_recipes.bench.shapes import Shape

_VERSION = 1


def write(results: Sequence[Result], setting: str, path: Path) -> None:
    """A model's results have a key of their own, so that every case in `results` has a shape."""
    document: dict[str, Any] = {"format_version": _VERSION, "setting": setting, "results": []}
    for result in results:
        entry = dataclasses.asdict(result)
        if isinstance(result.case, Case):
            entry["case"]["shape"] = result.case.shape._asdict()
            if result.case.quantize is None:  # Then the first release reads the file too.
                del entry["case"]["quantize"]
            document["results"].append(entry)
        else:
            document.setdefault("model_results", []).append(entry)
    path.write_text(json.dumps(document, indent=2) + "\n")


def read(path: Path) -> tuple[list[Result], str]:
    """The results and their setting."""
    document = json.loads(path.read_text())
    if (version := document.get("format_version")) != _VERSION:
        raise ValueError(f"{str(path)!r} has format_version {version}; this reads {_VERSION}")
    entries = document["results"] + document.get("model_results", [])
    return [_result(**entry) for entry in entries], document["setting"]


def _result(case: dict[str, Any], timings: dict[str, Any], **limits: float | None) -> Result:
    measured = {name: Timing(**timing) for name, timing in timings.items()}
    if "shape" not in case:
        return Result(ModelCase(**case), measured, **limits)
    shape = Shape(**case.pop("shape"))
    return Result(Case(shape=shape, **case), measured, **limits)
