"""`moe-train [overrides]`: reads the configuration and starts the recipe."""

import os
import re
import sys
from collections.abc import Sequence
from typing import Any, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from moe_recipes.catalog import RECIPES
from moe_recipes.config import PATHS, Recipe, check_numbers, dotted, override, quoted
from moe_recipes.errors import one_line_errors
from moe_recipes.training.earlier_run import take_options, with_its_recipe

_LIGHTNINGS_NAMES = {
    "trainer.precision": "here it is accelerator.precision",
    "trainer.accelerator": "here it is accelerator.device",
    "trainer.strategy": "the layout options choose it",
}

for _name, _schema in RECIPES.items():
    ConfigStore.instance().store(f"{_name}_schema", _schema, package="_global_")
OmegaConf.register_new_resolver("moe.expanduser", os.path.expanduser, replace=True)


def compose_recipe(overrides: Sequence[str] = ()) -> Any:
    """The options that `moe-train` would run with, for a program that is not `moe-train`."""
    with hydra.initialize_config_module("moe_configs", version_base="1.3"):
        overrides = with_its_recipe(list(map(_as_a_shell_would, overrides)))
        return _checked(hydra.compose("train", overrides), overrides)


def _checked(options: DictConfig, overrides: Sequence[str]) -> Recipe:
    try:
        _expand_paths(options)
        take_options(options, overrides, cast(Any, OmegaConf.get_type(options)).name)
        # Checked once more, since Hydra lets `+name=value` add any name.
        values = OmegaConf.to_container(options, resolve=True, throw_on_missing=True)
        checked = OmegaConf.merge(OmegaConf.get_type(options), values)
        recipe = cast(Recipe, OmegaConf.to_object(checked))
    except MissingMandatoryValue as error:
        raise ValueError(f"this recipe needs {error.full_key}=VALUE") from error
    except OmegaConfBaseException as error:
        raise _with_hint(error) from error
    check_numbers(recipe)
    if recipe.seed >= 2**32:  # numpy's limit.
        raise ValueError(f"seed is {recipe.seed}; it must be below {2**32}")
    if "://" in recipe.output_dir:
        raise ValueError(f"output_dir is {recipe.output_dir!r}; it must be a local folder")
    return recipe


def _expand_paths(options: DictConfig) -> None:
    """Any argument of a logger may be a path."""
    loggers: Any = OmegaConf.to_container(options.logger) if "logger" in options else {}
    arguments = [f"logger.{name}" for name in dotted(loggers)]
    for key in (*PATHS, *arguments):
        if isinstance(value := OmegaConf.select(options, key), str) and value.startswith("~"):
            OmegaConf.update(options, key, os.path.expanduser(value))


def _as_a_shell_would(word: str) -> str:
    """Not every shell expands `key=~/x`, and Hydra cannot read a tilde without quotes."""
    key, equals, value = word.partition("=")
    if word.startswith("~/"):
        return os.path.expanduser(word)
    return key + equals + os.path.expanduser(value)


@one_line_errors("moe-train")  # Here too, or Hydra adds a line of its own.
def _run(options: DictConfig) -> None:
    overrides = list(HydraConfig.get().overrides.task)
    if HydraConfig.get().mode == RunMode.MULTIRUN:
        options.output_dir = HydraConfig.get().runtime.output_dir
        overrides.append(override("output_dir", options.output_dir))
    _checked(options, overrides).run()


def _with_hint(error: Exception) -> ValueError:
    lines = (str(cause).partition("\n")[0] for cause in (error, error.__cause__) if cause)
    text = " ".join(lines)
    moved = (new for old, new in _LIGHTNINGS_NAMES.items() if old in text)
    return ValueError(f"{text} ({next(moved, '--help lists the options')})")


def _how_to_quote(argument: str) -> str:
    key, _, value = argument.partition("=")
    return f"quote a value with special characters twice: {quoted(key, value)}"


def main() -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, instead of printing a page.
    sys.argv[1:] = with_its_recipe(list(map(_as_a_shell_would, sys.argv[1:])))
    with one_line_errors("moe-train"):
        try:
            hydra.main("pkg://moe_configs", "train", version_base="1.3")(_run)()
        except OverrideParseException as error:
            raise ValueError(
                f"cannot read {error.override!r}; write key=value, and "
                f"{_how_to_quote(error.override)}"
            ) from error
        except HydraException as error:
            if several := re.match("Ambiguous value for argument '(.*)'", str(error)):
                raise ValueError(
                    f"{several[1]!r} gives several values; add --multirun to run each, or "
                    f"{_how_to_quote(several[1])}"
                ) from error
            raise _with_hint(error) from error


if __name__ == "__main__":
    main()
