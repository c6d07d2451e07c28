"""The output folder. One run has it at a time, and only what a run wrote is ever removed."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from moe_recipes.config import INPUTS, Recipe, dotted, listed
from moe_recipes.files import remove

_LOCK = ".moe-train.lock"
# Users give these names to their own copies too, so they are a run's only if it has left the mark.
_KEPT, _KEPT_MARK = r"checkpoints/(best|step-\d+)\.(ckpt|partial|ckpt\.partial)", ".moe-train.kept"
# What a run writes: a regular expression for each part of a path.
_EVERY_RUN = (
    r"checkpoints/last\.(ckpt|partial|ckpt\.partial)",
    r"summary\.json(\.partial)?",
    r"(record\.json|report\.html)(\.partial)?",
)
_LIGHTNING = (
    *_EVERY_RUN,
    r"logs/version_\d+/metrics\.csv|hparams\.yaml",
    r"tensorboard/version_\d+/events\.out\.tfevents\..+|hparams\.yaml",
)
_OUTPUTS = {
    "finetune": (
        *_LIGHTNING,
        r"model/model(-\d+-of-\d+)?\.safetensors(\.index\.json)?",
        r"model/adapter_(config\.json|model\.safetensors)",
        r"model/(generation_|tokenizer_)?config\.json|chat_template\.jinja|merges\.txt",
        r"model/(tokenizer|vocab|added_tokens|special_tokens_map)\.json|tokenizer\.model",
    ),
    "translation": (
        *_EVERY_RUN,
        r"checkpoints/(checkpoint(_last|_best|[\d_]+|\.best_\w+_[\d.]+)|crash)\.pt(\.tmp)?",
        r"data-bin/dict\.(src|tgt)\.txt|\w+\.src-tgt\.(src|tgt)\.(bin|idx)|preprocess\.log",
        r"pieces/(train|valid|test)\.(src|tgt)",
        r"sentencepiece\.model|(dictionary|translations|generate-test)\.txt",
        r"(preprocess|train|generate)\.log",
    ),
}


def outputs_in(folder: Path) -> list[Path]:
    """What a run has written to `folder`."""
    recipe, keeps = _recipe_in(folder), (folder / _KEPT_MARK).exists()
    return _named_as_outputs(folder, recipe, keeps) if recipe else []


def resumes_in_place(config: Recipe, resume: Path | None) -> bool:
    checkpoints = Path(config.output_dir, "checkpoints")
    return resume is not None and resume.parent.resolve() == checkpoints.resolve()


def check_folder(config: Recipe, resume: Path | None) -> None:
    """For one rank. Raises if `claim_folder` would, and changes nothing."""
    if Path(config.output_dir, _LOCK).exists():
        with _locked(Path(config.output_dir)):
            pass
    _outdated(config, resume)


@contextlib.contextmanager
def claim_folder(config: Recipe, resume: Path | None) -> Iterator[None]:
    """For one rank, after `check_folder`. Removes an earlier run, unless this one resumes it."""
    (folder := Path(config.output_dir)).mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        for path in _outdated(config, resume):
            remove(path)
            with contextlib.suppress(OSError):  # It is not empty.
                for parent in path.relative_to(folder).parents[:-1]:
                    (folder / parent).rmdir()
        (folder / "checkpoints").mkdir(exist_ok=True)
        if _keeps_more(config):
            (folder / _KEPT_MARK).touch()
        yield


def _keeps_more(config: Recipe) -> bool:
    options = dotted(dataclasses.asdict(config))
    return options.get("trainer.keep_best") or options.get("trainer.keep_checkpoints", 1) > 1


def _locked(folder: Path) -> Any:
    try:
        return FileLock(folder / _LOCK).acquire(timeout=0)
    except Timeout:
        raise ValueError(
            f"output_dir {str(folder)!r} is in use by a run that is still going; choose another"
        ) from None


def _outdated(config: Recipe, resume: Path | None) -> list[Path]:
    """What must go before this run starts. Raises unless it may."""
    outputs = outputs_in(folder := Path(config.output_dir))
    named, in_place = (
        _named_as_outputs(folder, config.name, _keeps_more(config)),
        resumes_in_place(config, resume),
    )
    own = outputs + (_named_as_outputs(folder, config.name, False) if in_place else [])
    if foreign := [path for path in named if path not in own]:
        raise ValueError(
            f"{str(foreign[0])!r} is not known to be a run's, and this one would write over it; "
            "move it, or choose another output_dir"
        )
    if in_place:
        return []
    if outputs and not config.overwrite:
        taken = dict.fromkeys(path.relative_to(folder).parts[0] for path in outputs)
        raise ValueError(
            f"output_dir {str(folder)!r} holds a run's {', '.join(taken)}; choose another, "
            "or add overwrite=true, or resume that run"
        )
    options = dotted(dataclasses.asdict(config)) | vars(config)
    for option in INPUTS:
        for value in listed(options.get(option) or []):
            if _is_among(Path(value).expanduser().resolve(), outputs, folder):
                raise ValueError(
                    f"{option} is {value!r}, which overwrite=true would remove; give another "
                    "output_dir"
                )
    return outputs


def _is_among(path: Path, outputs: list[Path], folder: Path) -> bool:
    """Whether `path` is one of the outputs, lies in one, or is a subfolder that holds one."""
    if folder.resolve().is_relative_to(path):
        return False
    real = (output.resolve() for output in outputs)
    return any(output.is_relative_to(path) or path.is_relative_to(output) for output in real)


def _named_as_outputs(folder: Path, recipe: str, keeps: bool) -> list[Path]:
    found = []
    kept = (_KEPT, re.escape(_KEPT_MARK)) if keeps else ()
    for pattern in (*_OUTPUTS.get(recipe, _LIGHTNING), *kept):
        paths = [folder]
        for part in pattern.split("/"):
            inner = (path for outer in paths if outer.is_dir() for path in outer.iterdir())
            paths = sorted(path for path in inner if re.fullmatch(part, path.name))
        found += [path for path in paths if not path.is_dir() or path.suffix == ".ckpt"]
    return found


def _recipe_in(folder: Path) -> str | None:
    """That of the run in `folder`. Without a summary, Lightning's recipes all look alike."""
    if recipe := _own_json(folder / "summary.json").get("recipe"):
        return recipe
    if (folder / "pieces" / "train.src").exists() and (folder / "sentencepiece.model").exists():
        return "translation"
    started = (folder / _LOCK).exists() or "windows" in _own_json(folder / "record.json")
    return "lm" if started else None


def _own_json(file: Path) -> dict[str, Any]:
    try:
        contents = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return {}
    return contents if isinstance(contents, dict) and "format_version" in contents else {}
