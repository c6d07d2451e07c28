"""A model's own balance loss, over the tokens of all ranks."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_backends.records import widest_dtype
from moe_integrations.collectives.mirrored import mirrored
from moe_integrations.exchange.placement import Placement
from moe_integrations.parallel.attributes import changed
from moe_integrations.parallel.tensors import sharded_layers

_FUNCTION = "load_balancing_loss_func"  # Each model's file has its own copy, under this name.


def has_balance_loss(model: nn.Module) -> bool:
    return _home_of_loss(type(model)) is not None


def forward(model: nn.Module, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The model's forward. Without gradients the loss stays this rank's, as an `MoE`'s does."""
    sharded: list[Any] = sharded_layers(model) if torch.is_grad_enabled() else []
    if not sharded:
        return own(*args, **kwargs)
    layer, placement = sharded[0]
    loss = functools.partial(_loss_of_all_ranks, placement, layer.idle)
    with changed(_home_of_loss(type(model)), **{_FUNCTION: loss}):
        return own(*args, **kwargs)


def _home_of_loss(model_class: type) -> object | None:
    """The Python module in which the class's forward looks the function up."""
    for base in model_class.__mro__:
        function = inspect.unwrap(vars(base).get("forward", object))
        if inspect.isfunction(function) and _FUNCTION in function.__code__.co_names:
            return sys.modules[function.__module__]
    return None


def _loss_of_all_ranks(
    placement: Placement,
    idle: bool,
    gate_logits: tuple[Tensor, ...] | None,
    num_experts: int,
    top_k: int = 2,
    attention_mask: Tensor | None = None,
) -> Tensor | int:
    """Collective. E · Σₑ (assignments of e) · (probability of e) / rows², with layers pooled."""
    if not isinstance(gate_logits, tuple):
        return 0
    device = gate_logits[0].device
    sums = torch.zeros(2 * num_experts + 1, dtype=widest_dtype(device), device=device)
    for logits in gate_logits:
        probs = logits.softmax(-1)
        real = probs.new_full((len(probs), 1), not idle, dtype=torch.bool)
        if attention_mask is not None:
            real = real & attention_mask.reshape(-1, 1).bool()
        chosen = torch.zeros_like(probs).scatter_(1, probs.topk(top_k).indices, 1)
        parts = (part.where(real, 0).sum(0, dtype=sums.dtype) for part in (chosen, probs, real))
        sums = sums + torch.cat(list(parts))

    def added_up(values: Tensor) -> Tensor:
        total = values.clone()
        dist.all_reduce(total, group=placement.group("all"))
        return total / placement.tensor_parallel

    # The gradient is added up too, because each rank may give its loss another weight.
    counts, probs, rows = mirrored(sums, added_up, added_up).split([num_experts, num_experts, 1])
    return (num_experts * counts @ probs / rows[0].clamp(min=1).square()).float()
