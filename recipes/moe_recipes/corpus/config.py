"""The types of the `data` options of the recipes that read text."""

from dataclasses import dataclass
from typing import Any

from moe_recipes.config import MISSING
from moe_recipes.training.config import DataConfig


@dataclass
class TextConfig(DataConfig):
    context: int = MISSING
    path: Any = None  # One or a list, as `sources_of` takes them.
    val_path: Any = None
    field: str = "text"
    val_tokens: int = 2**17
    cache_dir: str | None = None
    encoding: str | None = None
