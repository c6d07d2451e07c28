"""The optimizer that the `optimizer` config group names, and its schedule."""

import inspect
import math
from dataclasses import fields
from typing import Any

import torch
from torch import nn

from moe_integrations.optim import OneBitAdam, OneBitLamb, ZeroOneAdam
from moe_recipes.training.config import OptimizerConfig, TrainingConfig

_KINDS = {kind.__name__: kind for kind in (torch.optim.AdamW, OneBitAdam, OneBitLamb, ZeroOneAdam)}
_A_FIFTH_BY_DEFAULT = ("freeze_step", "var_freeze_step", "local_step_scaler")


def build_optimizer(config: TrainingConfig, model: nn.Module) -> torch.optim.Optimizer:
    options = {
        option.name: getattr(config.optimizer, option.name) for option in fields(OptimizerConfig)
    }
    name, _ = options.pop("name"), options.pop("warmup_steps")
    if name not in _KINDS:
        raise ValueError(f"optimizer.name is {name!r}; it must be one of {list(_KINDS)}")
    accepted = inspect.signature(_KINDS[name]).parameters
    given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    if unused := [key for key in given if key not in accepted]:
        raise ValueError(f"optimizer.{unused[0]} is set, but {name} has no such option")

    fifth = max(config.trainer.max_steps // 5, 1)
    # In mixed precision Lightning refuses to clip for a fused optimizer, even with no loss scaler.
    fused = None if (config.accelerator.precision or "").endswith("mixed") else True
    defaults = dict.fromkeys(_A_FIFTH_BY_DEFAULT, fifth) | {"fused": fused, "model": model}
    given = {key: value for key, value in defaults.items() if key in accepted} | given
    trained = [p for p in model.parameters() if p.requires_grad]
    matrices, vectors = [p for p in trained if p.ndim > 1], [p for p in trained if p.ndim <= 1]
    groups: Any = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    kind: Any = _KINDS[name]
    return kind(groups, betas=(0.9, 0.95), **given)


def rate(config: TrainingConfig, step: int) -> float:
    """The factor on the learning rate: a linear warm-up, then a cosine down to a tenth."""
    warmup, steps = config.optimizer.warmup_steps, config.trainer.max_steps
    if step <= warmup:
        return (step + 1) / (warmup + 1)
    return 0.55 + 0.45 * math.cos(math.pi * (step - warmup) / (steps - warmup))
