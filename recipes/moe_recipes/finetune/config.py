"""The types of the `finetune` recipe's options."""

import math
from dataclasses import dataclass, field

from moe_recipes.config import MISSING
from moe_recipes.corpus.config import TextConfig
from moe_recipes.training.config import TrainerConfig, TrainingConfig

_DEFAULT_STEPS = 200


@dataclass
class LoraConfig:
    rank: int | None = None
    alpha: float | None = None


@dataclass
class ModelConfig:
    name: str = MISSING
    num_experts: int | None = MISSING
    top_k: int | None = MISSING
    dtype: str | None = None
    quantize: str | None = None
    lora: LoraConfig = field(default_factory=LoraConfig)


@dataclass
class FinetuneTrainerConfig(TrainerConfig):
    max_steps: int | None = MISSING  # type: ignore[assignment]
    epochs: float | None = None
    activation_checkpointing: bool = False

    def __post_init__(self) -> None:
        if self.max_steps is None and self.epochs is None:
            self.max_steps = _DEFAULT_STEPS

    def count_steps(self, steps_an_epoch: float) -> None:
        """Sets `max_steps` to the limit that comes first."""
        if self.epochs is not None:
            steps = math.ceil(round(self.epochs * steps_an_epoch, 9))
            self.max_steps = min(steps, self.max_steps or steps)


@dataclass
class FinetuneConfig(TrainingConfig):
    name = "finetune"

    data: TextConfig = field(default_factory=TextConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    trainer: FinetuneTrainerConfig = field(default_factory=FinetuneTrainerConfig)
