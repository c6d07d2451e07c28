"""The types of the `lm` recipe's options."""

from dataclasses import dataclass, field

from omegaconf import MISSING

from moe_recipes.config import Recipe, may_be_zero


@dataclass
class DataConfig:
    path: str | None = MISSING
    context: int = MISSING
    batch_size: int = MISSING


@dataclass
class ModelConfig:
    dim: int = MISSING
    layers: int = MISSING
    heads: int = MISSING
    hidden_dim: int = MISSING
    num_experts: int = MISSING
    top_k: int = MISSING
    backend: str = MISSING


@dataclass
class OptimizerConfig:
    lr: float = MISSING
    weight_decay: float = may_be_zero()
    warmup_steps: int = may_be_zero()


@dataclass
class TrainerConfig:
    devices: int | None = MISSING
    max_steps: int = MISSING
    precision: str = MISSING
    gradient_clip_val: float = may_be_zero()
    checkpoint_every: int = MISSING


@dataclass
class LMConfig(Recipe):
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)

    def run(self) -> None:
        from moe_recipes.lm.run import run

        run(self)
