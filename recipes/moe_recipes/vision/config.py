"""The types of the `vision` recipe's options."""

from dataclasses import dataclass, field

from moe_recipes.config import MISSING
from moe_recipes.training.config import DataConfig, RouterConfig, TrainingConfig


@dataclass
class ImageConfig(DataConfig):
    path: str | None = MISSING
    size: int | None = MISSING
    white: float | None = None


@dataclass
class ModelConfig:
    patch: int = MISSING
    dim: int = MISSING
    layers: int = MISSING
    heads: int = MISSING
    hidden_dim: int = MISSING
    num_experts: int = MISSING
    top_k: int = MISSING


@dataclass
class VisionConfig(TrainingConfig):
    name = "vision"

    data: ImageConfig = field(default_factory=ImageConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    router: RouterConfig = field(default_factory=RouterConfig)
