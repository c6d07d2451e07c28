"""Makes backend methods into `torch.library` operators, which compile and export as one node."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_PLAIN = (Tensor, torch.nn.Parameter)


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
    registered = torch.library.custom_op(name, without_autocast, mutates_args=())

    def call(*arguments: Any) -> Any:
        # The dispatcher costs more than a small kernel, so it is left out when it has no job.
        if torch.compiler.is_compiling() or _is_observed(arguments):
            return registered(*arguments)
        return without_autocast(*arguments)

    vars(call).update(
        register_fake=registered.register_fake, register_autograd=registered.register_autograd
    )
    return call


def _is_observed(arguments: tuple[Any, ...]) -> bool:
    """Whether autograd, a tracer, a transform or a tensor subclass must see a call."""
    with_grad = torch.is_grad_enabled()
    for value in arguments:
        if isinstance(value, Tensor) and (
            type(value) not in _PLAIN or value.is_meta or (with_grad and value.requires_grad)
        ):
            return True
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.autograd.forward_ad._current_level >= 0
    )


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
