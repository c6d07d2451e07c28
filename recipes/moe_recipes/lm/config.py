"""The types of the `lm` recipe's options."""

from dataclasses import dataclass, field

from moe_recipes.config import MISSING, may_be_zero
from moe_recipes.corpus.config import TextConfig
from moe_recipes.training.config import RouterConfig, TrainerConfig, TrainingConfig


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
    kv_heads: int | None = None
    shared_hidden_dim: int = may_be_zero(0)
    dense_layers: int = may_be_zero(0)
    norm: str = "rms"

    @property
    def dense_hidden_dim(self) -> int:
        """A dense block is as wide as the experts that one token takes."""
        return self.top_k * self.hidden_dim + self.shared_hidden_dim


@dataclass
class LMTrainerConfig(TrainerConfig):
    activation_checkpointing: bool = False
    compile: bool = False


@dataclass
class LMConfig(TrainingConfig):
    name = "lm"

    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    router: RouterConfig = field(default_factory=RouterConfig)
    trainer: LMTrainerConfig = field(default_factory=LMTrainerConfig)
