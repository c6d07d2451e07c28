"""A recipe's checkpoint: Lightning's, with one more entry that describes the run."""

import dataclasses
import pickle
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import nn

from moe_integrations.checkpoint import load_checkpoint
from moe_integrations.checkpoint.archives import allowing_harmless_classes, check_archive
from moe_integrations.checkpoint.folder import MANIFEST, Stored
from moe_integrations.checkpoint.location import Location
from moe_integrations.parallel.state import own_state_dict
from moe_recipes.config import dotted
from moe_recipes.files import replacing
from moe_recipes.folder import resumes_in_place
from moe_recipes.training.config import TrainingConfig

KEY = "moe_recipe"
FORMAT_VERSION = 2
# What format 1 leaves unsaid, by recipe.
_OPTIMIZER_IN_1 = {"schedule": "cosine", "decay_fraction": None, "betas": [0.9, 0.95]}
_MODEL_IN_1 = {"lm": {"kv_heads": None, "shared_hidden_dim": 0, "dense_layers": 0, "norm": "layer"}}
_OF_THE_WEIGHTS = ("model.", "data.tokenizer")
# For the length of a run. The optimizer's options come back with its state.
_FIXED = (*_OF_THE_WEIGHTS, "router.", "optimizer.")


def describe(config: TrainingConfig) -> dict[str, Any]:
    options = dataclasses.asdict(config)
    del options["logger"]  # It may hold a service's key.
    directory = str(Path.cwd())  # Relative paths among the options start there.
    return {
        "version": FORMAT_VERSION,
        "recipe": config.name,
        "config": options,
        "directory": directory,
    }


def last_checkpoint(run: Path) -> Path:
    return run / "checkpoints" / "last.ckpt"


def locate(path: Path) -> Path:
    """The checkpoint that `path` is, or the last one of the run that it is."""
    is_run = path.is_dir() and not (path / MANIFEST).exists() and not any(path.glob("tensors-*"))
    return last_checkpoint(path) if is_run else path


class ReplacingIO(TorchCheckpointIO):
    """A kill or a full disk leaves the checkpoint before this one whole.

    Lightning's own draft is in /tmp, from where it is copied if that is another file system.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        with replacing(Path(path)) as draft, draft.open("wb") as file:
            torch.save(checkpoint, file)


def read(path: Path, weights: bool = False) -> dict[str, Any]:
    """Opens a checkpoint without running any code from it.

    A sharded one's "state_dict" is read only if `weights` are asked for.
    """
    stored = Stored(path) if path.is_dir() else None
    contents = stored.manifest["extra"] if stored else read_file(path)
    if not isinstance(contents, dict) or KEY not in contents:
        raise ValueError(f"{str(path)!r} is not a checkpoint of moe-train")
    if (version := contents[KEY]["version"]) > FORMAT_VERSION:
        raise ValueError(f"{str(path)!r} has format {version}; upgrade moe-integrations to open it")
    if version == 1:
        options, recipe = contents[KEY]["config"], contents[KEY]["recipe"]
        options["optimizer"] = _OPTIMIZER_IN_1 | options["optimizer"]
        options["model"] = _MODEL_IN_1.get(recipe, {}) | options["model"]
    return contents | {"state_dict": stored.weights()} if weights and stored else contents


def read_file(path: Path) -> Any:
    if not path.is_file():
        raise ValueError(f"there is no checkpoint at {str(path)!r}")
    check_archive(Location.of(path))
    try:
        with allowing_harmless_classes():
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{str(path)!r} is damaged, or would run code if it were loaded"
        ) from error
    except RuntimeError as error:
        cause = "not a checkpoint, or its start is damaged" if path.stat().st_size else "empty"
        raise ValueError(f"{str(path)!r} is {cause}") from error


def check_resume(config: TrainingConfig, path: Path) -> dict[str, Any]:
    """Raises unless a run with these options can go on from the checkpoint.

    Returns its options, and its "step".
    """
    last, sharded = last_checkpoint(Path(config.output_dir)), config.trainer.sharded_checkpoint
    if resumes_in_place(config, path) and last.exists() and last.is_dir() != sharded:
        raise ValueError(
            f"the run in {config.output_dir!r} has trainer.sharded_checkpoint={not sharded}; "
            "give that, or another output_dir"
        )
    contents = _read_for(config, path, _FIXED, "to resume")
    options = dotted(contents[KEY]["config"])
    # The data may move, but the default data must not take its place by an oversight.
    if (saved := options["data.path"]) and dotted(describe(config)["config"])["data.path"] is None:
        raise ValueError(f"data.path is None, but the checkpoint to resume has {saved}")
    return options | {"step": contents["global_step"]}


def check_init_from(config: TrainingConfig, path: Path) -> None:
    _read_for(config, path, _OF_THE_WEIGHTS, "of init_from")


def _read_for(config: TrainingConfig, path: Path, fixed: tuple[str, ...], use: str) -> Any:
    contents = read(path)
    if (recipe := contents[KEY]["recipe"]) != config.name:
        raise ValueError(f"recipe is {config.name}, but the checkpoint {use} has {recipe}")
    given = dotted(describe(config)["config"])
    for name, saved in dotted(contents[KEY]["config"]).items():
        if name.startswith(fixed) and given[name] != saved:
            raise ValueError(f"{name} is {given[name]}, but the checkpoint {use} has {saved}")
    return contents


def load_weights(path: Path, module: nn.Module) -> None:
    """Collective if `module` is sharded."""
    if path.is_dir():
        load_checkpoint(path, module)
        return
    try:
        module.load_state_dict(own_state_dict(module, read(path)["state_dict"]))
    except RuntimeError as error:
        reason = str(error).splitlines()[-1].strip()
        raise ValueError(f"the weights in {str(path)!r} do not fit the model: {reason}") from error


def check_steps_left(config: TrainingConfig, step: int) -> None:
    """A recipe may know its steps only once it has read its data."""
    if step >= config.trainer.max_steps:
        raise ValueError(f"the checkpoint is at step {step}; trainer.max_steps must be above that")
