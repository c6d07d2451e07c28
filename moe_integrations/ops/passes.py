"""Which of autograd's passes is running. torch has no public way to ask."""

from collections.abc import Callable

import torch


def in_backward() -> bool:
    """True in a forward pass too, if activation checkpointing is repeating it."""
    return torch._C._current_graph_task_id() != -1


def in_reentrant_first_pass() -> bool:
    """Inside an autograd function's forward, as a reentrant checkpoint's first pass is."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def after_backward(callback: Callable[[], None]) -> None:
    """From within a backward pass: calls `callback` when that pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
