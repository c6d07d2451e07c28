"""A differentiable collective, made from two plain ones."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Step = Callable[[Tensor], Tensor]


def mirrored(tensor: Tensor, there: Step, back: Step) -> Tensor:
    """`there(tensor)`, whose gradient goes through `back`."""
    return _Mirrored.apply(tensor, there, back)


def sum_over_ranks(tensor: Tensor, group: dist.ProcessGroup, divisor: int) -> Tensor:
    """Collective. The ranks' sum, divided by `divisor`. The gradients are added up likewise."""

    def added_up(values: Tensor) -> Tensor:
        dist.all_reduce(total := values.clone(), group=group)
        return total / divisor

    return mirrored(tensor, added_up, added_up)


class _Mirrored(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, there: Step, back: Step) -> Tensor:
        ctx.there, ctx.back = there, back
        return there(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return mirrored(grad, ctx.back, ctx.there), None, None
