"""Makes backend methods into `torch.library` operators, which compile and export as one node."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def operator(body: Callable[..., Any]) -> Any:
    """Registers `body` as `moe_integrations::<its name>`. Autocast is off inside it."""

    @functools.wraps(body)
    def without_autocast(*arguments: Any) -> Any:
        device = arguments[0].device
        if autocast_dtype(device) is None:
            return body(*arguments)
        with torch.autocast(device.type, enabled=False):
            return body(*arguments)

    name = f"moe_integrations::{body.__name__.lstrip('_')}"
    return torch.library.custom_op(name, without_autocast, mutates_args=())


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype that autocast asks for on `device`, or None if it is off."""
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return None


def autocast(tensor: Tensor) -> Tensor:
    """`tensor` as autocast would hand it to a matrix product."""
    dtype = autocast_dtype(tensor.device)
    return tensor if dtype is None or tensor.dtype == torch.float64 else tensor.to(dtype)


def exporting() -> bool:
    """torch 2.8 compiles `torch.compiler.is_exporting()` to True, so this reads its flag."""
    return torch.compiler._is_exporting_flag


def exporting_to_onnx() -> bool:
    """If so, operators spell themselves out in standard ones; see standard.py."""
    return exporting() and torch.onnx.is_in_onnx_export()
