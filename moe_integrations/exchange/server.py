"""The handshake of evaluation and generation, in which each rank makes its own number of calls."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from moe_integrations.collectives.groups import require_same
from moe_integrations.exchange.handshake import Agreement, Call, Handshake, Status
from moe_integrations.exchange.placement import Placement


class Server(Handshake):
    """Keeps ranks in step that make different calls, by running the lowest layer that any wants.

    A rank that wants another layer, or none, takes part with no tokens, and asks again.
    """

    serving = True

    def __init__(self, placement: Placement, device: torch.device) -> None:
        super().__init__(placement)
        self._device, self._failed = device, False
        # Each runs one layer's experts for the peers. A call's `layer` is its place here.
        self.layers: list[Callable[[Call, Agreement, torch.device], None]] = []

    def agree(
        self,
        call: Call,
        device: torch.device,
        counts: Sequence[Tensor] = (),
        sums: Tensor | None = None,
    ) -> Agreement:
        """Serves the peers until `call` is the one to run, or until all are done."""
        if self._failed:
            raise ValueError("A call inside this serve_experts has failed; leave the block first")
        while True:
            self._failed = True  # If the headers raise, they raise on every rank.
            agreement = super().agree(call, device, counts)
            self._failed = False
            chosen, joining = _next_call(agreement.calls)
            agreement.received[[theirs is None for theirs in joining]] = 0
            if chosen is None or (call.status, call.layer) == (chosen.status, chosen.layer):
                return agreement
            agreement.sent.zero_()
            self.layers[chosen.layer](chosen, agreement, self._device)

    def wait_for_all(self, new_layers: int = 0) -> None:
        """Serves the peers until every one has called this, to add equally many layers."""
        if not self._failed:
            self.agree(Call(Status.DONE, True, layer=len(self.layers) + new_layers), self._device)

    def fail(self, device: torch.device | None = None) -> None:
        if not self._failed:
            self._failed = True
            super().fail(self._device)

    def _compare(self, calls: list[Call]) -> None:
        self._require_same_pass(calls)
        if not all(theirs.inside_serve_experts for theirs in calls):
            self._require_same_call(list(calls))
        chosen, joining = _next_call(calls)
        if chosen is not None:
            self._require_same_call(joining)
            return
        require_same(
            "the number of layers to serve",
            {r: c.layer for r, c in zip(self.placement.members("exchange"), calls, strict=True)},
            "Give the outermost serve_experts a ModuleList of all sharded models that run inside",
        )


def _next_call(calls: list[Call]) -> tuple[Call | None, list[Call | None]]:
    """The call to run, if any rank has one, and each rank's call if it is to the same layer."""
    asking = [call for call in calls if call.status == Status.CALLING]
    if (chosen := min(asking, key=lambda call: call.layer, default=None)) is None:
        return None, [None] * len(calls)
    return chosen, [c if c in asking and c.layer == chosen.layer else None for c in calls]
