"""`resume` and `init_from` take from their checkpoint the options that the command leaves out."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from moe_recipes.config import dotted

# The ranks, the layout and the device belong to the machine, and change no result.
_TAKEN = {
    "resume": ("seed", "model.", "router.", "optimizer.", "data.", "trainer.", "compression."),
    "init_from": ("model.", "router.", "optimizer.", "data."),
}
_OF_THE_MACHINE = ("trainer.devices", "data.cache_dir")
_LENGTH = {"trainer.max_steps", "trainer.epochs"}


def with_its_recipe(arguments: Sequence[str]) -> list[str]:
    """The recipe decides which options exist, so it must be known before Hydra composes them."""
    given = _values(arguments)
    for key in _TAKEN:
        if "recipe" not in given and (contents := _read(given.get(key))):
            at = next(n for n, one in enumerate(arguments) if key in _values([one]))
            return [*arguments[:at], f"recipe={contents['recipe']}", *arguments[at:]]
    return list(arguments)


def take_options(options: DictConfig, overrides: Sequence[str], recipe: str) -> None:
    """Changes `options` in place. Hydra must be initialised."""
    key = "resume" if options.resume else "init_from"
    contents = _read(options.get(key))
    if not contents or contents["recipe"] != recipe:  # The run will say what is wrong.
        return
    given, saved = _values(overrides), _flat(contents["config"])
    now, defaults = _flat(options), _flat(hydra.compose("train", [f"recipe={recipe}"]))
    is_finished, is_extended = (
        contents["step"] >= saved["trainer.max_steps"],
        given.keys() & _LENGTH,
    )
    if is_finished or is_extended:
        saved = {name: value for name, value in saved.items() if name not in _LENGTH}
    for name in saved.keys() & {"data.path", "data.val_path"}:
        saved[name] = _seen_from_here(saved[name], contents.get("directory"))
    for name, value in saved.items():
        # No choice of a group sets the norm, so `model=small` still resumes a run with LayerNorm.
        by_group = name.partition(".")[0] in given and name != "model.norm"
        left_out = not (name in given or by_group) and now.get(name) == defaults.get(name)
        if left_out and name.startswith(_TAKEN[key]) and name not in _OF_THE_MACHINE:
            OmegaConf.update(options, name, value, merge=False)
    in_place = key == "resume" and contents["is_run"] and (is_extended or not is_finished)
    if in_place and "output_dir" not in given:
        options.output_dir = options.resume


def _seen_from_here(path: Any, directory: str | None) -> Any:
    """A path, or a list of them, that was given in `directory`. If that is gone, all has moved."""
    if isinstance(path, list):
        return [_seen_from_here(one, directory) for one in path]
    is_elsewhere = directory and directory != os.getcwd() and os.path.isdir(directory)
    if not is_elsewhere or not isinstance(path, str) or path.startswith(("hf:", "~")):
        return path
    return str(Path(directory or "", path))


def _values(arguments: Sequence[str]) -> dict[str, Any]:
    """Of the overrides among them. Hydra reports those that it cannot read."""
    values = {}
    for argument in arguments:
        with contextlib.suppress(HydraException):
            override = OverridesParser.create().parse_override(argument)
            values[override.key_or_group] = override.value()
    return values


def _flat(options: Any) -> dict[str, Any]:
    plain: Any = OmegaConf.to_container(options) if isinstance(options, DictConfig) else options
    flat = dotted(plain) | {"seed": plain["seed"]}
    return {name: value for name, value in (flat | dotted(flat)).items() if type(value) is not dict}


def _read(path: object) -> dict[str, Any] | None:
    if not isinstance(path, str | int):
        return None
    from moe_recipes.training import checkpoint  # torch is slow to import.

    given = Path(os.path.expanduser(str(path)))
    with contextlib.suppress(ValueError, OSError):
        contents = checkpoint.read(found := checkpoint.locate(given))
        return contents[checkpoint.KEY] | {
            "step": contents["global_step"],
            "is_run": found != given,
        }
    return None
