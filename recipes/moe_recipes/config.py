"""What the options of all recipes share. The YAML files in `moe_configs` give their values."""

import math
import re
import shlex
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, ClassVar

MISSING: Any = "???"  # OmegaConf's mark. It is spelt out, so that the models import without Hydra.

# The paths that a run reads.
INPUTS = ("resume", "init_from", "data.path", "data.val_path", "data.tokenizer", "model.name")
PATHS = (*INPUTS, "output_dir", "data.cache_dir")


def may_be_zero(default: Any = MISSING) -> Any:
    return field(default=default, metadata={"may_be_zero": True})


@dataclass
class Recipe:
    name: ClassVar[str]  # As in `recipe=lm`.

    seed: int = may_be_zero()
    output_dir: str = MISSING
    overwrite: bool = MISSING
    resume: str | None = MISSING

    def run(self) -> None:
        """Each recipe in the catalog has its own."""
        raise NotImplementedError


def check_numbers(config: Any, prefix: str = "") -> None:
    """Every number is above 0, or at least 0 where its field says so."""
    for option in fields(config):
        name, value = prefix + option.name, getattr(config, option.name)
        if is_dataclass(value):
            check_numbers(value, f"{name}.")
        elif type(value) in (int, float):
            zero = option.metadata.get("may_be_zero")
            if value == math.inf or not (value >= 0 if zero else value > 0):
                raise ValueError(
                    f"{name} is {value}; it must be finite and {'at least' if zero else 'above'} 0"
                )


def dotted(options: dict[str, Any]) -> dict[str, Any]:
    """The options within groups, by names such as "model.dim"."""
    groups = {name: group for name, group in options.items() if isinstance(group, dict)}
    return {f"{name}.{key}": value for name in groups for key, value in groups[name].items()}


def listed(paths: Any) -> list[str]:
    """An option that takes one path or several."""
    return [str(path) for path in (paths if isinstance(paths, list) else [paths])]


def override(key: str, value: object) -> str:
    """For Hydra, with a value that stays text."""
    text = re.sub(r"(\\*)('|\Z)", lambda m: 2 * m[1] + ("\\'" if m[2] else ""), str(value))
    return f"{key}='{text}'"


def quoted(key: str, value: object) -> str:
    """An override, quoted once for Hydra and once for the shell."""
    if not set(text := str(value)) & set("'\"$`!"):
        return f"\"{key}='{text}'\""
    return shlex.quote(key + '="' + text.replace('"', '\\"') + '"')
