"""The types of the `translation` recipe's options."""

from dataclasses import dataclass, field

from moe_recipes.config import MISSING, Recipe, may_be_zero


@dataclass
class DataConfig:
    path: str = MISSING
    source: str | None = MISSING
    target: str | None = MISSING
    vocabulary: int = MISSING
    batch_tokens: int = MISSING
    encoding: str | None = None


@dataclass
class ModelConfig:
    dim: int = MISSING
    layers: int = MISSING
    heads: int = MISSING
    ffn_dim: int = MISSING
    num_experts: int = may_be_zero()
    top_k: int = MISSING
    moe_every: int = MISSING
    dropout: float = may_be_zero()


@dataclass
class OptimizerConfig:
    lr: float = MISSING
    warmup_steps: int = MISSING


@dataclass
class TrainerConfig:
    devices: int | None = MISSING
    max_epochs: int = MISSING
    max_steps: int | None = MISSING
    flags: list[str] = MISSING


@dataclass
class AcceleratorConfig:
    backend: str = MISSING


@dataclass
class TranslationConfig(Recipe):
    name = "translation"

    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    accelerator: AcceleratorConfig = field(default_factory=AcceleratorConfig)
