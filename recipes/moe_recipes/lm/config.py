"""The types of the `lm` recipe's options."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import cast

from omegaconf import MISSING, OmegaConf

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
    name: str = "AdamW"
    lr: float = MISSING
    weight_decay: float = may_be_zero()
    warmup_steps: int = may_be_zero()
    freeze_step: int | None = None
    factor_max: float | None = None
    var_freeze_step: int | None = None
    var_update_scaler: int | None = None
    local_step_scaler: int | None = None
    local_step_clipper: int | None = None


@dataclass
class TrainerConfig:
    devices: int | None = MISSING
    expert_parallel: int | None = MISSING
    reduce_dtype: str | None = MISSING
    exchange_dtype: str | None = MISSING
    max_steps: int = MISSING
    precision: str = MISSING
    ipex: bool = MISSING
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


def default_config(optimizer: str = "adamw", overrides: Sequence[str] = ()) -> LMConfig:
    """The recipe's options for a program that is not `moe-train`."""
    recipe, group = (
        OmegaConf.create(files("moe_configs").joinpath(f"{name}.yaml").read_text("utf-8"))
        for name in ("recipe/lm", f"optimizer/{optimizer}")
    )
    del recipe.defaults
    changes = OmegaConf.from_dotlist(["seed=0", *overrides])
    return cast(LMConfig, OmegaConf.merge(LMConfig, recipe, {"optimizer": group}, changes))
