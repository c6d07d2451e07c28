"""The types of the `lm` recipe's options."""

from dataclasses import dataclass, field

from moe_recipes.config import MISSING, may_be_zero
from moe_recipes.corpus.config import TextConfig
from moe_recipes.training.config import RouterConfig, TrainingConfig


@dataclass
class DataConfig(TextConfig):
    tokenizer: str | None = MISSING


@dataclass
class ModelConfig:
    dim: int = MISSING
    layers: int = MISSING
    heads: int = MISSING
    hidden_dim: int = MISSING
    num_experts: int = may_be_zero()
    top_k: int = MISSING


@dataclass
class LMConfig(TrainingConfig):
    name = "lm"

    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    router: RouterConfig = field(default_factory=RouterConfig)
