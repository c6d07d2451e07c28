"""The activations that kernels know by name, in plain torch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_aten = torch.ops.aten

DEFAULT_CLAMP = (7.0, 1.702, 1.0)  # TransformerEngine's limit, alpha and offset.


class Activation(NamedTuple):
    """`forward(pre [N, H or 2H]) -> [N, H]`, and `backward(grad [N, H], pre)` for `pre`."""

    gated: bool
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]


def _gated(gate: Activation) -> Activation:
    def forward(pre: Tensor) -> Tensor:
        a, b = pre.chunk(2, -1)
        return gate.forward(a) * b

    def backward(grad: Tensor, pre: Tensor) -> Tensor:
        a, b = pre.chunk(2, -1)
        return torch.cat([gate.backward(grad * b, a), grad * gate.forward(a)], -1)

    return Activation(True, forward, backward)


def clamped_swiglu(limit: float, alpha: float, offset: float) -> Activation:
    """a · sigmoid(alpha · a) · (b + offset), with a at most `limit` and b within ±`limit`."""

    def forward(pre: Tensor) -> Tensor:
        a, b = pre.chunk(2, -1)
        a = a.clamp(max=limit)
        return a * torch.sigmoid(alpha * a) * (b.clamp(-limit, limit) + offset)

    def backward(grad: Tensor, pre: Tensor) -> Tensor:
        a, b = pre.chunk(2, -1)
        gate, linear = a.clamp(max=limit), b.clamp(-limit, limit) + offset
        by_a = _aten.silu_backward(grad * linear, alpha * gate)
        by_b = grad * gate * torch.sigmoid(alpha * gate)
        return torch.cat([by_a.where(a <= limit, 0), by_b.where(b.abs() <= limit, 0)], -1)

    return Activation(True, forward, backward)


_GELU = Activation(False, F.gelu, _aten.gelu_backward)
_SILU = Activation(False, F.silu, _aten.silu_backward)

# The CPU kernels number them in this order.
ACTIVATIONS = {
    "relu": Activation(False, F.relu, lambda grad, pre: _aten.threshold_backward(grad, pre, 0)),
    "gelu": _GELU,
    "silu": _SILU,
    "swiglu": _gated(_SILU),
    "geglu": _gated(_GELU),
    "clamped_swiglu": clamped_swiglu(*DEFAULT_CLAMP),
}
