"""Stops a DDP wrapper from averaging the gradients that an optimizer averages itself."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from moe_backends._torch import ddp_parameters, hooks_of
from moe_integrations.parallel.gradients import follower_of


class Takeover:
    """A forward pre-hook of `ddp`, for as long as the optimizer lives and no other takes over.

    Attributes:
        parameters: the ids of those whose gradients DDP averages unless it is stopped.
    """

    def __init__(
        self, ddp: DistributedDataParallel, optimizer: Optimizer, trained: Sequence[Tensor]
    ) -> None:
        wrappers = filter(None, (ddp, follower_of(ddp)))
        self.parameters = {id(p) for w in wrappers for p in ddp_parameters(w) if p.requires_grad}
        left_out = self.parameters - set(map(id, trained))
        if names := [name for name, p in ddp.module.named_parameters() if id(p) in left_out]:
            raise ValueError(
                f"params lacks {names[0]}, whose gradient would no longer be averaged once the "
                "optimizer stops DDP; give it every parameter of model that trains"
            )
        for hook in hooks_of(ddp):
            if isinstance(hook, Takeover):
                hook._release()
        self._ddp = weakref.ref(ddp)  # The model may refer to the optimizer, and keep it alive.
        self.stopped = False
        self._handle = ddp.register_forward_pre_hook(self)
        self._release: Any = weakref.finalize(optimizer, self._hand_back)

    def stop(self, stopped: bool) -> None:
        if stopped != self.stopped and self._release.alive and (ddp := self._ddp()) is not None:
            ddp.require_backward_grad_sync = not stopped
        self.stopped = stopped

    def __call__(self, ddp: DistributedDataParallel, _: object) -> None:
        if self.stopped:  # Leaving no_sync, or a manual step in Lightning, turns it on again.
            ddp.require_backward_grad_sync = False

    def _hand_back(self) -> None:
        if self.stopped and (ddp := self._ddp()) is not None:
            ddp.require_backward_grad_sync = True
        self._handle.remove()
