"""What a router returns."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_backends import Gates
from moe_integrations.ops.tokens import checked_ids


class Routing(NamedTuple):
    """A router's decision. The leading dimensions are those of x, or one for all tokens."""

    ids: Tensor  # Integers [..., k], best first; -1 is no expert.
    weights: Tensor  # [..., k]
    probs: Tensor | None = None  # [..., E], summing to 1. The balance loss needs them.
    logits: Tensor | None = None  # [..., E], before any noise. The z-loss needs them.
    load: Tensor | None = None  # [..., E]: the chance of being chosen under fresh noise.
    max_assignments: int | None = None  # A bound on the live ids, if most are -1. It saves memory.
    gates: Gates | None = None  # The statistics that `Router` took while it chose.


def with_ids(routing: Routing, ids: Tensor) -> Routing:
    """`routing` with some ids set to -1. Its `gates` stay valid: they count before any drop."""
    _, *rest = routing  # torch 2.8 can compile neither `_replace` nor a slice.
    return Routing(ids, *rest)  # type: ignore[arg-type]


def top_scores(routing: Routing) -> Tensor:
    """[...]: each token's largest probability or, without those, its largest weight."""
    return (routing.weights if routing.probs is None else routing.probs).amax(-1)


def flattened(routing: Routing, x: Tensor, experts: int, trusted: bool) -> Routing:
    """Checks a routing of x [..., D], and gives it one row for each token.

    `trusted` says that a built-in router has just made it, so its ids are in range.
    """
    if not isinstance(routing, Routing):
        raise TypeError(f"the routing is a {type(routing).__name__}; it must be a Routing")
    if not isinstance(routing.ids, Tensor) or not isinstance(routing.weights, Tensor):
        raise TypeError(
            "routing.ids and routing.weights must be tensors; to replay ids, give them alone"
        )
    if routing.ids.is_floating_point() or routing.ids.dtype == torch.bool:
        raise TypeError(f"routing.ids has dtype {routing.ids.dtype}; it must hold integers")
    k = max(routing.ids.shape[-1], 1) if routing.ids.ndim else 1
    ids = _rows("ids", routing.ids, x, k).long()
    probs, logits, load = (
        None if tensor is None else _rows(name, tensor, x, experts)
        for name, tensor in (
            ("probs", routing.probs),
            ("logits", routing.logits),
            ("load", routing.load),
        )
    )
    ids = ids if trusted else checked_ids(ids, experts)
    weights = _rows("weights", routing.weights, x, k)
    return Routing(ids, weights, probs, logits, load, routing.max_assignments)


def _rows(name: str, tensor: Tensor, x: Tensor, width: int) -> Tensor:
    flat = (x.numel() // x.shape[-1], width)
    if tuple(tensor.shape) != (flat if tensor.ndim == 2 else (*x.shape[:-1], width)):
        wanted = [*x.shape[:-1], width]
        raise ValueError(f"routing.{name} has shape {list(tensor.shape)}; it must be {wanted}")
    if tensor.device != x.device:
        raise ValueError(f"routing.{name} is on {tensor.device}; it must be on {x.device}, as x is")
    return tensor.reshape(flat)
