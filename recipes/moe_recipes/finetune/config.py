"""The types of the `finetune` recipe's options."""

from dataclasses import dataclass, field

from moe_recipes.config import MISSING
from moe_recipes.corpus.config import TextConfig
from moe_recipes.training.config import TrainingConfig


@dataclass
class ModelConfig:
    name: str = MISSING
    num_experts: int | None = MISSING
    top_k: int | None = MISSING


@dataclass
class FinetuneConfig(TrainingConfig):
    name = "finetune"

    data: TextConfig = field(default_factory=TextConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
