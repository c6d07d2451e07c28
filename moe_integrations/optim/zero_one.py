"""0/1 Adam (Lu et al., 2022)."""

from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.optim.optimizer import ParamsT

from moe_integrations.optim.base import CompressedOptimizer
from moe_integrations.optim.bucket import Bucket, Slot, Spread


class ZeroOneAdam(CompressedOptimizer):
    """Adam that updates its variance ever more rarely, and later skips communication too.

    Through `var_freeze_step`, a step that updates the variance is exact, and any other sends the
    gradient's signs. Then replicas take local steps, and send the signs of their mean momentum at
    the end of each interval. It stops DDP from the start. See `OneBitAdam` for other arguments.

    Args:
        var_update_scaler: the gap between variance updates doubles after this many of them.
        local_step_scaler: the interval doubles after this many steps,
        local_step_clipper: up to this length.
    """

    _format = "ZeroOneAdam 1"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        model: nn.Module | None = None,
        *,
        var_freeze_step: int = 100_000,
        var_update_scaler: int = 16,
        local_step_scaler: int = 32_678,
        local_step_clipper: int = 16,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        bias_correction: bool = True,
        eps_inside_sqrt: bool = False,
        max_grad_norm: float = 0.0,
        group: ProcessGroup | None = None,
        amsgrad: bool = False,
        comm_backend_name: str = "nccl",
        cuda_aware: bool = False,
    ) -> None:
        super().__init__(locals())

    @property
    def replicas_agree(self) -> bool:
        return not any("anchor" in state for state in self.state.values())

    @torch.no_grad()
    def synchronize(self) -> None:
        """Collective. Ends the interval now, so that all replicas have the same weights."""
        if not self.replicas_agree:
            spread = self._laid_out()
            spread.measure_variance()
            for bucket in spread.buckets:
                _end_interval(bucket)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Inside an interval it also puts this replica's weights back."""
        super().load_state_dict(state_dict)
        for parameter, state in self.state.items():
            if "anchor" in state:
                parameter.detach().copy_(state["anchor"] + state["local_update"])

    def _is_exact(self, step: int) -> bool:
        options, gap, last = self.param_groups[0], 1, 0
        while step > (last := (last // gap + options["var_update_scaler"]) * gap):
            gap *= 2
        return step <= options["var_freeze_step"] and step % gap == 0

    def _leaves_averaging_to_ddp(self) -> bool:
        return False  # Or a trainer would clip the mean in some steps, and its own in others.

    def _entries_that_differ(self) -> tuple[str, ...]:
        return () if self.replicas_agree else ("exp_avg", "local_update")

    def _ends_interval(self, step: int) -> bool:
        options = self.param_groups[0]
        doublings = (step - options["var_freeze_step"] - 1) // options["local_step_scaler"]
        return step % min(2 ** min(doublings, 62), options["local_step_clipper"]) == 0

    def _update(self, spread: Spread, step: int) -> None:
        options = self.param_groups[0]
        if step > options["var_freeze_step"]:
            for slot in spread.slots:
                _step_locally(slot)
            for bucket in spread.buckets if self._ends_interval(step) else ():
                _end_interval(bucket)
            return
        for bucket in spread.buckets:
            if self._is_exact(step):
                bucket.advance_moments()
            else:
                bucket.average_in_one_bit()
                for slot in bucket.slots:
                    slot.advance_momentum()
        if step > options["var_update_scaler"]:  # The momentum holds noise in exact steps too.
            spread.measure_variance()
        for bucket in spread.buckets:
            for slot in bucket.active_slots():
                slot.descend()
            if step == options["var_freeze_step"]:
                bucket.forget_errors()  # They belong to gradients, and momenta travel from now on.


def _step_locally(slot: Slot) -> None:
    """The weights are the anchor, which all replicas share and decay, plus a local update."""
    state = slot.state
    if "anchor" not in state:
        anchor = torch.empty_like(slot.wire).copy_(slot.parameter)
        state.update(anchor=anchor, local_update=torch.zeros_like(anchor), rate_sum=0.0)
    slot.advance_momentum()
    slot.decay(state["anchor"])
    rate = slot.lr * slot.momentum_correction()
    state["local_update"].addcdiv_(state["exp_avg"], slot.denominator(), value=-rate)
    state["rate_sum"] += rate
    torch.add(state["anchor"], state["local_update"], out=slot.parameter)


def _end_interval(bucket: Bucket) -> None:
    """Collective. Takes the interval again from the anchor, with the replicas' mean momentum."""
    slots = [slot for slot in bucket.slots if "anchor" in slot.state]
    for slot in slots:
        update, rate_sum = slot.state.pop("local_update"), slot.state["rate_sum"]
        if rate_sum:
            torch.mul(update, slot.denominator(), out=slot.wire).div_(-rate_sum)
        else:
            slot.wire.copy_(slot.state["exp_avg"])
    bucket.average_in_one_bit()
    for slot in slots:
        anchor, rate_sum = slot.state.pop("anchor"), slot.state.pop("rate_sum")
        slot.state["exp_avg"].copy_(slot.wire)
        slot.parameter.copy_(anchor.addcdiv_(slot.wire, slot.denominator(), value=-rate_sum))
