"""The types of the options that the Lightning recipes share.

A group's file in `moe_configs` lists only what differs from the defaults here.
"""

from dataclasses import dataclass, field
from typing import Any

from moe_recipes.config import MISSING, Recipe, may_be_zero


@dataclass
class DataConfig:
    batch_size: int = MISSING


@dataclass
class RouterConfig:
    scores: str = "softmax"
    normalize: bool | None = None
    cosine_dim: int | None = None
    noise: float = may_be_zero(0.0)
    bias_rate: float = may_be_zero(0.0)
    capacity_factor: float = may_be_zero(0.0)
    eval_capacity_factor: float | None = may_be_zero(None)
    seat_by: str = "position"
    balance_loss: str = "switch"
    balance_weight: float = may_be_zero(0.01)
    z_weight: float = may_be_zero(0.0)


@dataclass
class OptimizerConfig:
    name: str = "AdamW"
    lr: float = MISSING
    weight_decay: float = may_be_zero()
    warmup_steps: int = may_be_zero()
    schedule: str = "cosine"
    decay_fraction: float | None = None
    betas: list[float] = field(default_factory=lambda: [0.9, 0.95])
    momentum: float | None = may_be_zero(None)
    freeze_step: int | None = None
    factor_max: float | None = None
    var_freeze_step: int | None = None
    var_update_scaler: int | None = None
    local_step_scaler: int | None = None
    local_step_clipper: int | None = None


@dataclass
class LayoutConfig:
    expert_parallel: int | None = None
    expert_slices: int = 1
    chunks: int = 1
    two_level: bool = False
    fsdp: bool = False
    slice_mode: str = "auto"
    ranks_per_node: int | None = None
    rebalance_every: int = may_be_zero(0)


@dataclass
class CompressionConfig:
    reduce_dtype: str | None = None
    exchange_dtype: str | None = None


@dataclass
class AcceleratorConfig:
    device: str = "auto"
    backend: str = "auto"
    precision: str | None = None
    ipex: bool = False


@dataclass
class TrainerConfig:
    devices: int | None = MISSING
    max_steps: int = MISSING
    accumulate_grad_batches: int = MISSING
    gradient_clip_val: float = may_be_zero()
    log_every: int = MISSING
    validate_every: int = MISSING
    checkpoint_every: int = MISSING
    sharded_checkpoint: bool = MISSING
    keep_checkpoints: int = MISSING
    keep_best: bool = MISSING


@dataclass
class TrainingConfig(Recipe):
    init_from: str | None = None
    data: DataConfig = field(default_factory=DataConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    layout: LayoutConfig = field(default_factory=LayoutConfig)
    compression: CompressionConfig = field(default_factory=CompressionConfig)
    accelerator: AcceleratorConfig = field(default_factory=AcceleratorConfig)
    logger: dict[str, Any] = field(default_factory=dict)

    def module(self) -> Any:
        """The class of the recipe's LightningModule. Each recipe in the catalog has its own."""
        raise NotImplementedError

    def sharding(self) -> dict[str, Any]:
        """The arguments of `shard_experts`."""
        options = vars(self.layout) | {"exchange_dtype": self.compression.exchange_dtype}
        del options["fsdp"], options["rebalance_every"]
        return options | {"expert_parallel": self.layout.expert_parallel or "auto"}
