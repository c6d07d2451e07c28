"""1-bit LAMB (Li et al., 2021)."""

import math

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim.optimizer import ParamsT

from moe_integrations.optim.base import CompressedOptimizer
from moe_integrations.optim.bucket import Slot, Spread
from moe_integrations.parallel.state import parameters_of


class OneBitLamb(CompressedOptimizer):
    """LAMB through `freeze_step`. Then each tensor keeps its mean trust ratio, times a factor.

    The momentum travels as signs, and the factor follows the variance that it implies. Norms are
    those of whole tensors, however the experts are sharded. See `OneBitAdam` for other arguments.

    Args:
        min_coeff, max_coeff: the range of the trust ratio, ‖p‖ / ‖update‖.
        coeff_beta: the decay of its running mean.
        factor_min, factor_max: the range of the factor.
        factor_threshold: the factor's largest relative change in a step.
    """

    _format = "OneBitLamb 1"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        model: nn.Module | None = None,
        *,
        freeze_step: int = 100_000,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        coeff_beta: float = 0.9,
        factor_max: float = 4.0,
        factor_min: float = 0.5,
        factor_threshold: float = 0.1,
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
        self._coefficients: list[float] = []
        super().__init__(locals())

    def get_lamb_coeffs(self) -> list[float]:
        """What the last step multiplied each trained tensor's rate by."""
        return list(self._coefficients)

    def _update(self, spread: Spread, step: int) -> None:
        coefficients = _warm_up(spread) if self._is_exact(step) else _compressed(spread)
        for slot, coefficient in coefficients.items():
            if slot.active:
                slot.parameter.sub_(slot.wire, alpha=slot.lr * coefficient)
        by_parameter = {slot.parameter: value for slot, value in coefficients.items()}
        self._coefficients = [by_parameter[p] for p in parameters_of(self) if p in by_parameter]


def _warm_up(spread: Spread) -> dict[Slot, float]:
    """Collective. Leaves the updates on the wire, and returns their coefficients."""
    for bucket in spread.buckets:
        bucket.advance_moments()
    rows = [
        (_squares(slot.parameter.to(slot.wire.dtype)), _write_update(slot, slot.denominator())[1])
        for slot in spread.slots
    ]
    coefficients = dict.fromkeys(spread.slots, 1.0)
    for slot, (weights, update) in zip(spread.slots, spread.whole(rows), strict=True):
        if slot.active and weights and update:
            state, options = slot.state, slot.options
            ratio = _clamp(math.sqrt(weights / update), options["min_coeff"], options["max_coeff"])
            state["coeff_step"] = count = state.get("coeff_step", 0) + 1
            share = (1 - options["coeff_beta"]) / (1 - options["coeff_beta"] ** count)
            state["coeff"] = (1 - share) * state.get("coeff", 0.0) + share * ratio
            coefficients[slot] = ratio
    return coefficients


def _compressed(spread: Spread) -> dict[Slot, float]:
    """Collective. The same, after the freeze."""
    for bucket in spread.buckets:
        bucket.average_momentum()
    ratios, squares = [], []
    for slot in spread.slots:
        denominator, fresh = slot.denominator(), _advance_fresh_variance(slot)
        ratio = denominator / slot.denominator(fresh.clone())
        ratios.append([ratio.max() if ratio.numel() else ratio.sum()])
        squares.append(_write_update(slot, denominator))

    coefficients = {}
    wholes = (spread.whole(ratios, dist.ReduceOp.MAX), spread.whole(squares))
    for slot, (factor,), (without_decay, update) in zip(spread.slots, *wholes, strict=True):
        state, options = slot.state, slot.options
        share = min(1.0, math.sqrt(without_decay / update)) if update else 1.0
        factor = _clamp(share * factor + 1 - share, options["factor_min"], options["factor_max"])
        last, change = state.get("factor", 1.0), options["factor_threshold"]
        state["factor"] = _clamp(factor, last * (1 - change), last * (1 + change))
        coefficients[slot] = state.get("coeff", 1.0) * state["factor"]
    return coefficients


def _advance_fresh_variance(slot: Slot) -> Tensor:
    """Takes the new momentum from the wire, and the gradient that would have led to it."""
    (beta1, beta2), momentum = slot.options["betas"], slot.state["exp_avg"]
    if "exp_avg_sq_fresh" not in slot.state:
        slot.state["exp_avg_sq_fresh"] = slot.variance()
    gradient = slot.wire.sub(momentum, alpha=beta1).div_(1 - beta1)
    momentum.copy_(slot.wire)
    return slot.state["exp_avg_sq_fresh"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)


def _write_update(slot: Slot, denominator: Tensor) -> tuple[Tensor, Tensor]:
    """Puts m̂ / d + λp on the wire. Returns its sum of squares without and with the decay."""
    update = slot.wire.copy_(slot.state["exp_avg"]).div_(denominator)
    without_decay = _squares(update.mul_(slot.momentum_correction()))
    return without_decay, _squares(update.add_(slot.parameter, alpha=slot.options["weight_decay"]))


def _squares(tensor: Tensor) -> Tensor:
    return tensor.norm().square()


def _clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)
