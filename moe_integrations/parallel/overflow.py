"""With loss scaling, an overflow in one rank's experts must skip the step on every rank."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from moe_integrations.parallel.state import parameters_of
from moe_integrations.parallel.tensors import held_experts
from moe_integrations.parallel.uneven import group_of


@torch.no_grad()
def spread_overflow(model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """Collective. If an optimizer's expert gradient is not finite on any rank, one is on all."""
    if not (held := held_experts(model)):
        return
    device = next(model.parameters()).device
    with_grad = [
        [p for p in parameters_of(optimizer) if p.grad is not None and p.numel()]
        for optimizer in optimizers
    ]
    experts = ([p.grad for p in parameters if id(p) in held] for parameters in with_grad)
    largest = [nn.utils.get_total_norm(grads, math.inf).to(device) for grads in experts]  # type: ignore[arg-type]
    overflows = torch.stack([~norm.isfinite() for norm in largest]).float()
    dist.all_reduce(overflows, group=group_of(model))
    for parameters, overflow in zip(with_grad, overflows, strict=True):
        if parameters and (grad := parameters[0].grad) is not None:
            grad.masked_fill_(overflow > 0, math.inf)
