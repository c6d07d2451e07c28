"""Carries the auxiliary losses from forward to backward, with no graph. Nothing is a collective.

Forward books a loss's value, and ties the loss itself to the layer's output. In backward the tie
asks for the loss's gradient, which `add_aux_loss` has provided by then. So the gradient follows
any scaling of the total loss, and survives activation checkpointing.
"""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from moe_backends._torch import after_backward, in_transform
from moe_backends.records import sum_dtype
from moe_integrations._checks import check_number
from moe_integrations._patching import patch
from moe_integrations.layer.base import ShardableLayer, layers_in
from moe_integrations.layer.statistics import StepCounts
from moe_integrations.routing.balance import Balance

_ties: "weakref.WeakSet[LossTie]" = weakref.WeakSet()


class LossTie:
    """One layer's auxiliary loss: its value since the last `add_aux_loss`, then its gradient."""

    def __init__(self) -> None:
        _ties.add(self)
        self.value: Tensor | None = None
        self.gradient: Tensor | None = None  # It is set for the length of a backward pass.
        self.calls_tied = self.calls_reached = 0
        self.later_weight: Callable[[], float] | None = None  # See `weighted_later`.
        self._doubtful = self._warned = False

    def book(self, value: Tensor, tied: bool, doubtful: bool) -> None:
        """Adds a call's loss.

        Inside a reentrant checkpoint, torch hides whether gradients were on. In evaluation mode
        they seldom were, so such a call is `doubtful`, and is dropped if a certain one follows.
        """
        if self._doubtful and not doubtful:
            self.value = None
        self._doubtful = doubtful and (self._doubtful or self.value is None)
        self.value = value if self.value is None else self.value + value
        self.calls_tied += tied

    def gradient_on(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """What backward gives the auxiliary loss of each call: a scalar."""
        if self.gradient is not None:
            self.calls_reached += 1
            # A blocking copy from the host would wait for all that the device has yet to do.
            return self.gradient.to(device, dtype, non_blocking=self.gradient.is_cpu, copy=True)
        if not self._warned:
            for tie in list(_ties):  # One warning for the model, not one a layer.
                tie._warned |= tie is self or tie.value is not None
            warnings.warn(
                "This backward pass leaves out the auxiliary loss of an MoE layer. Use "
                "add_aux_loss(model, loss).backward(), or set balance_weight and z_weight to 0.",
                stacklevel=2,
            )
        return torch.zeros((), dtype=dtype, device=device)


class TieLoss(torch.autograd.Function):
    """Returns y, with the loss `value` tied to it."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, value: Tensor, tie: LossTie) -> Tensor:
        ctx.tie, ctx.dtype = tie, value.dtype
        return y.detach()  # Neither a copy nor a view, which callers could not change in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, ctx.tie.gradient_on(grad.device, ctx.dtype), None


class BalancedLayer(ShardableLayer):
    """A layer with auxiliary losses of ours."""

    balance: Balance
    balance_weight: float
    z_weight: float
    tie: LossTie
    step_counts: StepCounts | None  # Only if the balance loss or a router's bias follows steps.


def add_aux_loss(model: nn.Module, loss: Tensor, *, scale: float = 1.0) -> Tensor:
    """loss + scale × the weighted auxiliary losses of the calls with gradients since last time.

    Call it once for each backward pass, outside compiled code, and before any division or loss
    scaling: `(add_aux_loss(model, loss) / n).backward()`. Every rank adds the same value.
    """
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        given = f"of shape {list(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
        raise ValueError(f"loss is {given}; it must be a tensor with one element")
    check_number("scale", scale)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be an nn.Module")
    total, added = loss, []
    layers = [module for module in model.modules() if isinstance(module, BalancedLayer)]
    if in_transform() and any(layer.balance_weight or layer.z_weight for layer in layers):
        raise NotImplementedError(
            "add_aux_loss is called under torch.func or in forward mode, where an MoE layer has no "
            "auxiliary loss; use backward(), or leave that loss out"
        )
    for layer in layers:
        if (tie := layer.tie).value is not None:
            value = tie.value if scale == 1 else scale * tie.value
            total = total + value.to(loss.device, sum_dtype(loss.dtype))
            weight = tie.later_weight and tie.later_weight()
            added.append((layer, tie.calls_tied, scale / (weight or 1.0)))
        tie.value, tie.calls_tied = None, 0
    if added and torch.is_grad_enabled():
        total.requires_grad_().register_hook(functools.partial(_start_backward, added))
    return total


def _start_backward(added: list[tuple[BalancedLayer, int, float]], gradient: Tensor) -> None:
    """Gives each layer, whose calls were tied and scaled so, the gradient of its loss."""
    gradient = gradient.detach().reshape(())
    for layer, _, scale in added:
        layer.tie.gradient = gradient if scale == 1 else gradient * scale
        layer.tie.calls_reached = 0
    after_backward(functools.partial(_end_backward, added))


def _end_backward(added: list[tuple[BalancedLayer, int, float]]) -> None:
    for layer, _, _ in added:
        layer.tie.gradient = None
        if layer.step_counts is not None:
            layer.step_counts.end_backward()
    if any(layer.tie.calls_reached < tied for layer, tied, _ in added):
        warnings.warn(
            "This backward pass missed a call of an MoE layer, so its auxiliary loss gave no "
            "gradient. Make the loss depend on that call's output, or use torch.no_grad().",
            stacklevel=2,
        )


@contextlib.contextmanager
def aux_loss_in_backward(model: nn.Module, *, scale: float = 1.0) -> Iterator[None]:
    """For a pipeline stage, which has no loss to add to.

    Each backward pass inside acts as if `scale` × the auxiliary losses were part of its loss.
    """
    check_number("scale", scale)
    layers = layers_in(model, BalancedLayer).values()
    if any(layer.balance.scope == "step" for layer in layers):
        raise ValueError("balance_scope is 'step', which needs add_aux_loss; use 'global' here")
    for layer in layers:
        layer.tie.gradient = torch.tensor(scale, dtype=torch.float64, device="cpu")
    try:
        yield
    finally:
        for layer in layers:
            layer.tie.value, layer.tie.calls_tied, layer.tie.gradient = None, 0, None


def weighted_later(model: nn.Module, weight: Callable[[], float] | None) -> contextlib.ExitStack:
    """Inside, `add_aux_loss` allows for a `weight` that the whole loss has yet to get."""
    ties = (layer.tie for layer in layers_in(model, BalancedLayer).values())
    return patch(*ties, later_weight=weight)


def layers_under(loss: Tensor, model: nn.Module) -> nn.Module:
    """The layers that `loss` depends on. A GAN's step has a loss that skips the generator."""
    waiting, seen, ties = [loss.grad_fn], set(), set()
    while waiting:
        node: Any = waiting.pop()
        if node is not None and node not in seen:
            if "Checkpoint" in node.name() or "Compiled" in node.name():  # They hide their insides.
                return model
            seen.add(node)
            ties.add(getattr(node, "tie", None))
            waiting += [parent for parent, _ in node.next_functions]
    return nn.ModuleList(m for m in layers_in(model, BalancedLayer).values() if m.tie in ties)
