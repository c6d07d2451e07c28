"""Checks of the optimizers' options and parameters."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ProcessGroup

from moe_integrations._checks import check_choice, check_int, check_number
from moe_integrations.collectives.dtensors import is_dtensor
from moe_integrations.collectives.groups import rank_in

_SCHEDULE = (
    "freeze_step",
    "var_freeze_step",
    "var_update_scaler",
    "local_step_scaler",
    "local_step_clipper",
)
_AT_LEAST_ZERO = ("lr", "eps", "weight_decay", "max_grad_norm", "min_coeff", "factor_min")
_DEEPSPEEDS = ("amsgrad", "comm_backend_name", "cuda_aware")
SHARED = (*_SCHEDULE, "max_grad_norm")  # The same in every parameter group.

_CHECKS: dict[str, Callable[[str, Any], None]] = {
    **dict.fromkeys(_SCHEDULE, check_int),
    **dict.fromkeys(_AT_LEAST_ZERO, functools.partial(check_number, least=0)),
    "factor_threshold": functools.partial(check_number, least=0, most=1),
}


def defaults_among(arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of a constructor's `arguments` that each parameter group gets. Checks DeepSpeed's."""
    check_choice("amsgrad", arguments["amsgrad"], [False])
    # These are DeepSpeed's two names for using torch's process group, as always happens here.
    check_choice("comm_backend_name", arguments["comm_backend_name"], ["nccl", "compressed"])
    others = "self", "__class__", "params", "model", "group"
    return {name: value for name, value in arguments.items() if name not in (*others, *_DEEPSPEEDS)}


def check_group(group: dict[str, Any], defaults: dict[str, Any]) -> None:
    for name in filter(defaults.__contains__, _CHECKS):
        value = group[name]
        _CHECKS[name](name, value.item() if isinstance(value, torch.Tensor) else value)
    if len(group["betas"]) != 2:
        raise ValueError(f"betas is {group['betas']}; it must be two numbers")
    rates = dict(zip(("betas[0]", "betas[1]"), group["betas"], strict=True))
    for name, rate in (rates | {"coeff_beta": group.get("coeff_beta", 0)}).items():
        check_number(name, rate, 0, 1)
        if rate == 1:
            raise ValueError(f"{name} is {rate}; it must be below 1")
    for low, high in (("min_coeff", "max_coeff"), ("factor_min", "factor_max")):
        if low in defaults:
            check_number(high, group[high], group[low])
    for name in filter(defaults.__contains__, SHARED):
        check_choice(f"{name}, which all groups share,", group[name], [defaults[name]])
    if "exp_avg_mask" in group:
        raise ValueError(
            "A group has exp_avg_mask; remove it, since idle weights need no mask here"
        )
    non_freeze = group.get("non_freeze", False)
    check_choice("non_freeze, since every group is compressed,", non_freeze, [False])

    for parameter in group["params"]:
        if is_dtensor(parameter):
            raise ValueError(
                "params holds a DTensor. FSDP2 averages gradients itself and keeps no replicas "
                "of a shard, so there is nothing to compress; use DDP, or FSDP2 with reduce_dtype"
            )
        if parameter.requires_grad and not parameter.is_floating_point():
            raise TypeError(f"params holds a {parameter.dtype} tensor; they must be real")


def check_process_group(name: str, group: object) -> None:
    if group is not None and not (isinstance(group, ProcessGroup) and rank_in(group) >= 0):
        raise TypeError(f"{name} is {group!r}; it must be None or a process group of this rank")
