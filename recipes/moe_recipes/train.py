"""`moe-train [overrides]`: reads the configuration and starts the recipe."""

import os
from typing import cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from moe_recipes.config import Recipe, check_numbers
from moe_recipes.errors import one_line_errors
from moe_recipes.lm.config import LMConfig
from moe_recipes.translation.config import TranslationConfig

RECIPES = {"lm": LMConfig, "translation": TranslationConfig}


@one_line_errors("moe-train")  # Here too, or Hydra adds a line of its own.
def _run(options: DictConfig) -> None:
    try:
        # Checked once more, since Hydra lets `+name=value` add any name.
        values = OmegaConf.to_container(options, resolve=True)
        checked = OmegaConf.merge(OmegaConf.get_type(options), values)
        recipe = cast(Recipe, OmegaConf.to_object(checked))
    except OmegaConfBaseException as error:
        raise _with_hint(error) from error
    check_numbers(recipe)
    recipe.run()


def _with_hint(error: Exception) -> ValueError:
    lines = (str(cause).partition("\n")[0] for cause in (error, error.__cause__) if cause)
    return ValueError(f"{' '.join(lines)} (--help lists the options)")


def main() -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, instead of printing a page.
    for name, schema in RECIPES.items():
        ConfigStore.instance().store(f"{name}_schema", schema, package="_global_")
    with one_line_errors("moe-train"):
        try:
            hydra.main("pkg://moe_configs", "train", version_base="1.3")(_run)()
        except OverrideParseException as error:
            key, _, value = error.override.partition("=")
            raise ValueError(
                f"cannot read {error.override!r}; write key=value, and quote a value with special "
                f"characters twice: \"{key}='{value}'\""
            ) from error
        except HydraException as error:
            raise _with_hint(error) from error


if __name__ == "__main__":
    main()
