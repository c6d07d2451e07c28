"""One parameter, with Adam's formulas for it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(eq=False)
class Slot:
    parameter: Tensor
    options: dict[str, Any]  # Its parameter group.
    state: dict[str, Any]
    wire: Tensor  # Its part of a flat buffer: first the gradient, then whatever is to travel.
    unit: float = 1.0  # It travels divided by this, so that one scale fits all tensors.
    floor: float = 0.0  # Under √v.
    active: bool = True  # False while no replica has a gradient for an exact step.

    def __post_init__(self) -> None:
        if not self.state:
            moments = {name: torch.zeros_like(self.wire) for name in ("exp_avg", "exp_avg_sq")}
            self.state.update(step=0, variance_step=0, **moments)

    def advance_momentum(self) -> None:
        """m ← β₁m + (1 - β₁)g, where g is on the wire."""
        self.state["exp_avg"].lerp_(self.wire, 1 - self.options["betas"][0])
        self.state["step"] += 1

    def advance_variance(self) -> None:
        """v ← β₂v + (1 - β₂)g², where g is on the wire."""
        beta = self.options["betas"][1]
        self.state["exp_avg_sq"].mul_(beta).addcmul_(self.wire, self.wire, value=1 - beta)
        self.state["variance_step"] += 1

    def momentum_correction(self) -> float:
        return self._correction(self.options["betas"][0], self.state["step"])

    def variance(self) -> Tensor:
        """v̂, as a new tensor."""
        correction = self._correction(self.options["betas"][1], self.state["variance_step"])
        return self.state["exp_avg_sq"] * correction

    def _correction(self, beta: float, steps: int) -> float:
        return 1 / (1 - beta**steps) if self.options["bias_correction"] and steps else 1.0

    def denominator(self, variance: Tensor | None = None) -> Tensor:
        """d = max(√v̂, floor) + eps. It is written over `variance`, if that is given."""
        v, eps = self.variance() if variance is None else variance, self.options["eps"]
        if self.floor:
            v.clamp_(min=self.floor**2)
        return v.add_(eps).sqrt_() if self.options["eps_inside_sqrt"] else v.sqrt_().add_(eps)

    @property
    def lr(self) -> float:
        """0 for a parameter that has been frozen since the first step."""
        return float(self.options["lr"]) if self.parameter.requires_grad else 0.0

    def decay(self, weights: Tensor) -> None:
        if self.options["weight_decay"]:
            weights.mul_(1 - self.lr * self.options["weight_decay"])

    def descend(self) -> None:
        """AdamW's move: p ← p - lr · (m̂ / d + λp)."""
        self.decay(self.parameter)
        rate = self.lr * self.momentum_correction()
        self.parameter.addcdiv_(self.state["exp_avg"], self.denominator(), value=-rate)
