"""Which of autograd's passes is running. torch has no public way to ask."""

import traceback
from collections.abc import Callable

import torch


def in_backward() -> bool:
    """True in a forward pass too, if activation checkpointing is repeating it."""
    return torch._C._current_graph_task_id() != -1


def in_reentrant_first_pass() -> bool:
    """Inside an autograd function's forward, as a reentrant checkpoint's first pass is."""
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return False
    # A compiled graph runs inside an autograd function too, but is never run again.
    frames = (frame for frame, _ in traceback.walk_stack(None))
    applying = next((f for f in frames if f.f_code is torch.autograd.Function.apply.__code__), None)
    return applying is None or applying.f_locals["cls"].__name__ != "CompiledFunction"


def in_inference() -> bool:
    """No backward pass can follow from this forward pass."""
    return not (torch.is_grad_enabled() or in_reentrant_first_pass() or in_backward())


def after_backward(callback: Callable[[], None]) -> None:
    """From within a backward pass: calls `callback` when that pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
