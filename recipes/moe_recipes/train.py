"""`moe-train [overrides]`: reads the configuration and starts the recipe."""

import os
import re
from collections.abc import Sequence
from typing import Any, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from moe_recipes.config import Recipe, check_numbers, quoted
from moe_recipes.errors import one_line_errors
from moe_recipes.finetune.config import FinetuneConfig
from moe_recipes.lm.config import LMConfig
from moe_recipes.translation.config import TranslationConfig
from moe_recipes.vision.config import VisionConfig

RECIPES = {
    "lm": LMConfig,
    "finetune": FinetuneConfig,
    "vision": VisionConfig,
    "translation": TranslationConfig,
}

for _name, _schema in RECIPES.items():
    ConfigStore.instance().store(f"{_name}_schema", _schema, package="_global_")


def compose_recipe(overrides: Sequence[str] = ()) -> Any:
    """The options that `moe-train` would run with, for a program that is not `moe-train`."""
    with hydra.initialize_config_module("moe_configs", version_base="1.3"):
        return _checked(hydra.compose("train", list(overrides)))


def _checked(options: DictConfig) -> Recipe:
    try:
        # Checked once more, since Hydra lets `+name=value` add any name.
        values = OmegaConf.to_container(options, resolve=True, throw_on_missing=True)
        checked = OmegaConf.merge(OmegaConf.get_type(options), values)
        recipe = cast(Recipe, OmegaConf.to_object(checked))
    except MissingMandatoryValue as error:
        raise ValueError(f"this recipe needs {error.full_key}=VALUE") from error
    except OmegaConfBaseException as error:
        raise _with_hint(error) from error
    check_numbers(recipe)
    return recipe


@one_line_errors("moe-train")  # Here too, or Hydra adds a line of its own.
def _run(options: DictConfig) -> None:
    if HydraConfig.get().mode == RunMode.MULTIRUN:
        options.output_dir = HydraConfig.get().runtime.output_dir
    _checked(options).run()


def _with_hint(error: Exception) -> ValueError:
    lines = (str(cause).partition("\n")[0] for cause in (error, error.__cause__) if cause)
    return ValueError(f"{' '.join(lines)} (--help lists the options)")


def _how_to_quote(override: str) -> str:
    key, _, value = override.partition("=")
    return f"quote a value with special characters twice: {quoted(key, value)}"


def main() -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, instead of printing a page.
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
