"""With loss scaling, an overflow on one rank must skip the step on every rank."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from moe_integrations.parallel.state import parameters_of
from moe_integrations.parallel.uneven import group_of


@torch.no_grad()
def spread_overflow(model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """Collective. If an optimizer has a gradient that is not finite on any rank, it has on all.

    Experts' gradients differ between ranks, and so do all once a 1-bit optimizer has stopped DDP.
    """
    device = next(model.parameters()).device
    with_grad = [
        [p for p in parameters_of(optimizer) if p.grad is not None and p.numel()]
        for optimizer in optimizers
    ]
    grads = ([p.grad for p in parameters] for parameters in with_grad)
    largest = [nn.utils.get_total_norm(own, math.inf).to(device) for own in grads]  # type: ignore[arg-type]
    overflows = torch.stack([~norm.isfinite() for norm in largest]).float()
    dist.all_reduce(overflows, group=group_of(model))
    for parameters, overflow in zip(with_grad, overflows, strict=True):
        if parameters and (grad := parameters[0].grad) is not None:
            grad.masked_fill_(overflow > 0, math.inf)
