"""Opaque operators through which compiled code reaches a layer when it runs, not when traced."""

import functools
import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from moe_integrations.routing.balance import Sums

_layers: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_numbers = itertools.count()

# A CUDA graph would replay what they read from Python, so the compiler must leave them out of it.
_opaque = functools.partial(
    torch.library.custom_op, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)


def new_handle(layer: Any) -> Tensor:
    """A tensor by which the operators find `layer`. A number would be compiled in."""
    _layers[number := next(_numbers)] = layer
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


@_opaque("moe_integrations::book")
def book(
    handle: Tensor,
    value: Tensor,
    sums: Tensor,
    earlier_load: Tensor | None,
    router: int,
    training: bool,
    with_grad: bool,
    tied: bool,
    unique: Tensor,
) -> Tensor:
    """The layer's `_book`. Returns a zero to add to the output, which ties the loss to it."""
    # The compiler reuses buffers.
    earlier_load = None if earlier_load is None else earlier_load.clone()
    kept = value.detach().clone(), Sums.unpack(sums.clone()), earlier_load
    _layers[int(handle)]._book(*kept, router, training, with_grad, tied)
    return torch.zeros_like(value)


@_opaque("moe_integrations::aux_gradient")
def _aux_gradient(grad: Tensor, handle: Tensor) -> Tensor:
    return _layers[int(handle)].tie.gradient_on(grad.device, grad.dtype)


@_opaque("moe_integrations::earlier_sums")
def earlier_sums(sums: Tensor, handle: Tensor, router: int) -> Tensor:
    return _layers[int(handle)].step_counts.earlier(router, sums).clone()


book.register_fake(lambda handle, value, *_: torch.empty_like(value))
_aux_gradient.register_fake(lambda grad, _: torch.empty_like(grad))
earlier_sums.register_fake(lambda sums, *_: torch.empty_like(sums))
book.register_autograd(
    lambda ctx, grad: (None, _aux_gradient(grad, *ctx.saved_tensors), *[None] * 7),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
)
