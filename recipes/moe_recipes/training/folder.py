"""The output folder. A run that it holds is never written over unasked."""

import dataclasses
import shutil
from pathlib import Path

from moe_recipes.config import dotted
from moe_recipes.training.checkpoint import last_checkpoint
from moe_recipes.training.config import TrainingConfig

OUTPUTS = (
    "checkpoints",
    "summary.json",
    "record.json",
    "report.html",
    "logs",
    "tensorboard",
    "model",
)
_INPUTS = ("resume", "data.path", "data.tokenizer", "model.name")


def check_folder(config: TrainingConfig, resume: Path | None) -> None:
    folder = Path(config.output_dir)
    last = last_checkpoint(folder)
    if _resumes_in_place(folder, resume):
        if last.exists() and (sharded := last.is_dir()) != config.trainer.sharded_checkpoint:
            raise ValueError(
                f"the run in {str(folder)!r} has trainer.sharded_checkpoint={sharded}; give that, "
                "or another output_dir"
            )
    elif taken := [name for name in OUTPUTS if _holds_files(folder / name)]:
        if not config.overwrite:
            raise ValueError(
                f"output_dir {str(folder)!r} holds a run's {', '.join(taken)}; choose another, "
                "or add overwrite=true, or resume that run"
            )
        _refuse_to_remove_inputs(config, [folder / name for name in taken])


def claim_folder(config: TrainingConfig, resume: Path | None) -> None:
    """Removes an earlier run, unless this one goes on from it. `check_folder` comes first."""
    folder = Path(config.output_dir)
    for name in () if _resumes_in_place(folder, resume) else OUTPUTS:
        if (path := folder / name).is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)
    last_checkpoint(folder).parent.mkdir(parents=True, exist_ok=True)


def _resumes_in_place(folder: Path, resume: Path | None) -> bool:
    checkpoints = last_checkpoint(folder).parent
    return resume is not None and resume.parent.resolve() == checkpoints.resolve()


def _holds_files(path: Path) -> bool:
    return path.is_file() or any(inner.is_file() for inner in path.rglob("*"))


def _refuse_to_remove_inputs(config: TrainingConfig, outputs: list[Path]) -> None:
    options = dotted(dataclasses.asdict(config)) | {"resume": config.resume}
    for option in _INPUTS:
        value = options.get(option)
        if value and any(Path(value).resolve().is_relative_to(o.resolve()) for o in outputs):
            raise ValueError(
                f"{option} is {value!r}, which overwrite=true would remove; give another output_dir"
            )
