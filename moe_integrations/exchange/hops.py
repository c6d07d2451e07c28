"""From the headers to the all-to-alls of a chunk: who sends how many rows to whom.

With one level a token hops once, to each rank that it needs. With two it first crosses to each
node that it needs, to the rank in the same place there, which hands it on within the node.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moe_integrations.exchange import header
from moe_integrations.exchange.header import Headers, distinct
from moe_integrations.exchange.placement import Placement


class Hop(NamedTuple):
    group: ProcessGroup
    send: list[int]
    receive: list[int]
    # owners [T, k] -> the ranks of `group` that each token goes to, [T, any width], or -1.
    destinations: Callable[[Tensor], Tensor]


def plan_hops(
    placement: Placement, headers: Headers, chunk: int, whole: bool
) -> tuple[list[Hop], int]:
    """The hops of one chunk, and how many assignments it brings to this rank's experts.

    A token goes to every slice of its expert or, if the ranks compute `whole` experts, to the
    rank that has the sender's slice index.
    """
    slices, size = placement.expert_slices, placement.exchange_size
    node, me = placement.ranks_per_node or size, placement.position % size
    owners_per_node = node // slices
    linked = (torch.arange(size, device="cpu") % slices == me % slices) | (not whole)
    sent, received = headers.sent[:, chunk], headers.received[:, chunk]
    arriving = received[:, header.ROWS] * linked
    live_ids = int((received[:, header.LIVE_IDS] * linked).sum())

    def ranks_in_node(owners: Tensor) -> Tensor:
        here = owners // owners_per_node == me // node
        first = distinct((owners % owners_per_node).where(here, -1))[..., None] * slices
        chosen = me % slices if whole else torch.arange(slices, device=owners.device)
        return (first + chosen).where(first >= 0, -1).flatten(1)

    if placement.ranks_per_node is None:
        leaving = (sent[:, header.ROWS] * linked).tolist()
        return [
            Hop(placement.group("exchange"), leaving, arriving.tolist(), ranks_in_node)
        ], live_ids

    rail = slice(me % node, None, node)
    between = Hop(
        placement.group("rail"),
        sent[rail, header.NODE_ROWS].tolist(),
        received[rail, header.NODE_ROWS].tolist(),
        lambda owners: distinct(owners // owners_per_node),
    )
    relayed = received[rail, header.RELAYED_ROWS :].sum(0).repeat_interleave(slices)
    within = Hop(
        placement.group("node"),
        (relayed * linked[:node]).tolist(),
        arriving.view(-1, node).sum(0).tolist(),
        ranks_in_node,
    )
    return [between, within], live_ids
