"""The types of `moe-train`'s options. The YAML files in `moe_configs` give their values."""

import math
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from omegaconf import MISSING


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
    weight_decay: float = field(default=MISSING, metadata={"may_be_zero": True})
    warmup_steps: int = field(default=MISSING, metadata={"may_be_zero": True})


@dataclass
class TrainerConfig:
    devices: int | None = MISSING
    max_steps: int = MISSING
    precision: str = MISSING
    gradient_clip_val: float = field(default=MISSING, metadata={"may_be_zero": True})
    checkpoint_every: int = MISSING


@dataclass
class TrainConfig:
    seed: int = field(default=MISSING, metadata={"may_be_zero": True})
    output_dir: str = MISSING
    overwrite: bool = MISSING
    resume: str | None = MISSING
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)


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
