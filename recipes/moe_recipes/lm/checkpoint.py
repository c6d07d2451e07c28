"""The recipe's checkpoint: Lightning's, with one more entry that describes the model."""

import pickle
from pathlib import Path
from typing import Any

import torch

from moe_recipes.lm.config import ModelConfig
from moe_recipes.lm.model import Decoder

KEY = "moe_recipe"
FORMAT_VERSION = 1


def describe(model: dict[str, Any], context: int) -> dict[str, Any]:
    """The backend is left out, since it belongs to the machine."""
    sizes = {name: value for name, value in model.items() if name != "backend"}
    return {"version": FORMAT_VERSION, "recipe": "lm", "model": sizes, "context": context}


def last_checkpoint(run: Path) -> Path:
    return run / "checkpoints" / "last.ckpt"


def read(path: Path) -> dict[str, Any]:
    """Opens a checkpoint without running any code from it."""
    if not path.is_file():
        raise ValueError(f"there is no checkpoint at {str(path)!r}")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (RuntimeError, OSError, pickle.UnpicklingError) as error:
        raise ValueError(
            f"{str(path)!r} is not a checkpoint of moe-train, or is damaged"
        ) from error
    if not isinstance(checkpoint, dict) or KEY not in checkpoint:
        raise ValueError(f"{str(path)!r} is not a checkpoint of moe-train")
    if (version := checkpoint[KEY]["version"]) > FORMAT_VERSION:
        raise ValueError(f"{str(path)!r} has format {version}; upgrade moe-integrations to open it")
    return checkpoint


def load_decoder(path: Path) -> tuple[Decoder, int]:
    """The model of a checkpoint or a run's folder, in one process, and its context length."""
    checkpoint = read(last_checkpoint(path) if path.is_dir() else path)
    decoder = Decoder(ModelConfig(**checkpoint[KEY]["model"], backend="auto"))
    state = checkpoint["state_dict"]
    decoder.load_state_dict({name.removeprefix("decoder."): state[name] for name in state})
    return decoder.eval(), checkpoint[KEY]["context"]
