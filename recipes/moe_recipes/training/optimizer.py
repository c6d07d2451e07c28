"""The optimizer that the `optimizer` config group names, and its schedule."""

import inspect
import math
import re
from typing import Any

import torch
from torch import nn

from moe_integrations.optim import Muon, OneBitAdam, OneBitLamb, ZeroOneAdam
from moe_recipes.training.config import OptimizerConfig, TrainingConfig

_KINDS = {k.__name__: k for k in (torch.optim.AdamW, Muon, OneBitAdam, OneBitLamb, ZeroOneAdam)}
_OF_THE_SCHEDULE = ("warmup_steps", "schedule", "decay_fraction")
_DECAY_FRACTION = 0.2
_A_FIFTH_BY_DEFAULT = ("freeze_step", "var_freeze_step", "local_step_scaler")


def build_optimizer(config: TrainingConfig, model: nn.Module) -> torch.optim.Optimizer:
    _check_schedule(config.optimizer)
    options = {
        key: value for key, value in vars(config.optimizer).items() if key not in _OF_THE_SCHEDULE
    }
    name, options["betas"] = options.pop("name"), tuple(options["betas"])
    if len(options["betas"]) != 2:
        raise ValueError(f"optimizer.betas is {config.optimizer.betas}; it must be two numbers")
    if name not in _KINDS:
        raise ValueError(f"optimizer.name is {name!r}; it must be one of {list(_KINDS)}")
    accepted = inspect.signature(_KINDS[name]).parameters
    given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    if unused := [key for key in given if key not in accepted]:
        raise ValueError(f"optimizer.{unused[0]} is set, but {name} has no such option")

    fifth = max(config.trainer.max_steps // 5, 1)
    # In mixed precision Lightning refuses to clip for a fused optimizer, even with no loss scaler.
    fused = None if (config.accelerator.precision or "").endswith("mixed") else True
    defaults: dict[str, Any] = {"fused": fused, "model": model, "adjust_lr_fn": "match_rms_adamw"}
    defaults |= dict.fromkeys(_A_FIFTH_BY_DEFAULT, fifth)
    given = {key: value for key, value in defaults.items() if key in accepted} | given
    trained = [p for p in model.parameters() if p.requires_grad]
    matrices, vectors = [p for p in trained if p.ndim > 1], [p for p in trained if p.ndim <= 1]
    groups: Any = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    if name == "Muon":
        hidden = _hidden_matrices(model)
        groups[0]["params"] = [p for p in matrices if id(p) in hidden]
        groups.append({"params": [p for p in matrices if id(p) not in hidden], "use_muon": False})
    kind: Any = _KINDS[name]
    return kind(groups, **given)


def _hidden_matrices(model: nn.Module) -> set[int]:
    """The ids of the weights in the model's list of blocks, except the routers' and biases."""
    named = model.named_parameters()
    in_blocks = ((name, p) for name, p in named if re.search(r"\.\d+\.", name))
    return {id(p) for name, p in in_blocks if not re.search(r"router|gate\.weight|bias|conv", name)}


def _check_schedule(options: OptimizerConfig) -> None:
    if options.schedule not in ("cosine", "wsd"):
        raise ValueError(f"optimizer.schedule is {options.schedule!r}; it must be cosine or wsd")
    if options.decay_fraction and (options.schedule != "wsd" or options.decay_fraction > 1):
        raise ValueError("optimizer.decay_fraction needs optimizer.schedule=wsd, and is at most 1")


def rate(config: TrainingConfig, step: int) -> float:
    """The factor on the learning rate, which first warms up linearly.

    Then "cosine" falls to a tenth. "wsd" stays, and in the last steps falls linearly towards 0.
    """
    options, steps = config.optimizer, config.trainer.max_steps
    warmup = options.warmup_steps
    if options.schedule == "wsd":
        decay = (options.decay_fraction or _DECAY_FRACTION) * steps
        return min((step + 1) / (warmup + 1), 1, (steps - step) / decay)
    if step <= warmup:
        return (step + 1) / (warmup + 1)
    return 0.55 + 0.45 * math.cos(math.pi * (step - warmup) / (steps - warmup))
