"""Dispatchers move tokens to the ranks that hold their slots, and move the results back.

They know nothing of experts, slices, chunks or gradient scales. The exchange sees to those.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional as F

from moe_backends import Plan
from moe_integrations.collectives.all_to_all import Route, send_rows
from moe_integrations.exchange.placement import Placement
from moe_integrations.ops.tokens import sort

# The columns of the counts that a rank tells each peer, for each chunk, in the handshake.
TOKENS = 0  # The tokens for that peer,
REPEATS = 1  # and their assignments to its slots, beyond the first of each.
NODE_TOKENS = 2  # With two levels: the tokens for the peer's node,
RELAYED_TOKENS = 3  # and from here on, those for each rank of that node.


class Dispatched(NamedTuple):
    """The rows that have reached this rank."""

    x: Tensor  # The tokens [N, D].
    ids: Tensor  # int64 [N, k]: this rank's slots from 0, and -1 for those of other ranks.
    weights: Tensor  # [N, k]
    handle: Any = None  # Whatever `combine` needs to take the results back.


class Dispatcher:
    """The base of all dispatchers. Each sharded layer has one; see `shard_experts`.

    Each of the `size` ranks of `group` holds `slots` experts, and this one is number `rank`.
    """

    def __init__(
        self, placement: Placement, slots: int, backend: str, kind: str = "exchange"
    ) -> None:
        self._placement, self._backend, self._kind = placement, backend, kind
        ranks = placement.members(kind)
        self.slots, self.rank, self.size = slots, ranks.index(placement.rank), len(ranks)

    @property
    def group(self) -> ProcessGroup:
        """The ranks that exchange tokens with this one."""
        return self._placement.group(self._kind)

    def dispatch(
        self, x: Tensor, ids: Tensor, weights: Tensor, route: Route
    ) -> Callable[[], Dispatched]:
        """Collective and differentiable. Sends off the tokens. Call the result to wait for them.

        x is [T, D]; ids and weights are [T, k]. An id is `rank · slots + slot`, or -1 for none.
        """
        raise NotImplementedError

    def combine(self, y: Tensor, handle: Any) -> Callable[[], Tensor]:
        """Collective and differentiable. Sends back y [N, D_out], a row for each that arrived.

        Call the result for [T, D_out], the sum of each token's rows.
        """
        raise NotImplementedError

    def _plan(self, ids: Tensor) -> tuple[Plan, Tensor]:
        """Before the handshake: the rows to send, and the counts [peer, column] to announce."""
        ranks = (ids // self.slots).sort(dim=1).values
        # A token goes to a rank once. Its repeats go to a second set of groups, only to be counted.
        groups = self.size + 1  # The one more takes the repeats of -1.
        ranks[:, 1:].add_(ranks[:, 1:] == ranks[:, :-1], alpha=groups)
        plan = sort(ranks, 2 * groups, None, self._backend)
        counts = plan.offsets.diff().view(2, groups)[:, : self.size].T
        return plan._replace(offsets=plan.offsets[:groups]), counts

    def _route(self, plan: Plan, sent: Tensor, received: Tensor) -> Route:
        """After the handshake, from the counts [peer, column] in both directions."""
        send, receive = sent[:, TOKENS].tolist(), received[:, TOKENS].tolist()
        plan = plan._replace(order=plan.order[: sum(send)])
        return Route(send, receive, plan, plan.order // plan.top_k, backend=self._backend)


class LocalDispatcher(Dispatcher):
    """Every expert is on this rank."""

    def dispatch(
        self, x: Tensor, ids: Tensor, weights: Tensor, route: Route
    ) -> Callable[[], Dispatched]:
        return lambda: Dispatched(x, ids, weights)

    def combine(self, y: Tensor, handle: None) -> Callable[[], Tensor]:
        return lambda: y


class AllToAllDispatcher(Dispatcher):
    """A token travels once to each rank that it needs, in one message with its ids and weights."""

    def dispatch(
        self, x: Tensor, ids: Tensor, weights: Tensor, route: Route
    ) -> Callable[[], Dispatched]:
        wait = send_rows((x, ids.int(), weights), route, self._placement.group(self._kind))
        return functools.partial(self._arrive, wait, route)

    def combine(self, y: Tensor, handle: Route) -> Callable[[], Tensor]:
        wait = send_rows([y], handle, self._placement.group(self._kind), homeward=True)
        return lambda: wait()[0]

    def _arrive(self, wait: Callable[[], Any], route: Route) -> Dispatched:
        x, ids, weights = wait()
        own = _own_slots(self.rank, self.size, self.slots, ids.device)[ids]
        return Dispatched(x, own, weights, route)


@functools.cache
def _own_slots(rank: int, size: int, slots: int, device: torch.device) -> Tensor:
    """For each id, and last for -1: its slot on `rank`, or -1."""
    around = rank * slots, (size - rank - 1) * slots + 1
    return F.pad(torch.arange(slots, device=device), around, value=-1)


class TwoLevelDispatcher(Dispatcher):
    """A token crosses to each node once, to the rank in the same place there, which hands it on.

    Only the slow step, between the nodes, runs in the background.
    """

    def __init__(self, placement: Placement, slots: int, backend: str) -> None:
        super().__init__(placement, slots, backend)
        self._within = AllToAllDispatcher(placement, slots, backend, "node")
        self._between = AllToAllDispatcher(placement, slots * self._within.size, backend, "rail")

    def dispatch(
        self, x: Tensor, ids: Tensor, weights: Tensor, route: Route
    ) -> Callable[[], Dispatched]:
        return functools.partial(self._hand_on, self._between.dispatch(x, ids, weights, route))

    def _hand_on(self, wait: Callable[[], Dispatched]) -> Dispatched:
        x, ids, weights, between = wait()
        within = self._within._route(self._within._plan(ids)[0], *between.relay)
        within = within._replace(compression=between.compression)
        return self._within.dispatch(x, ids, weights, within)()._replace(handle=(between, within))

    def combine(self, y: Tensor, handle: tuple[Route, Route]) -> Callable[[], Tensor]:
        between, within = handle
        return self._between.combine(self._within.combine(y, within)(), between)

    def _plan(self, ids: Tensor) -> tuple[Plan, Tensor]:
        (plan, by_node), (_, by_rank) = self._between._plan(ids), super()._plan(ids)
        of_node = torch.cat([by_node[:, :1], by_rank[:, TOKENS].view(len(by_node), -1)], dim=1)
        return plan, torch.cat([by_rank, of_node.repeat_interleave(self._within.size, 0)], dim=1)

    def _route(self, plan: Plan, sent: Tensor, received: Tensor) -> Route:
        rail = slice(self._within.rank, None, self._within.size)
        relayed = received[rail, RELAYED_TOKENS:].sum(0)
        arriving = received[:, TOKENS].view(-1, self._within.size).sum(0)
        route = super()._route(plan, sent[rail, NODE_TOKENS:], received[rail, NODE_TOKENS:])
        return route._replace(relay=(relayed[:, None], arriving[:, None]))
