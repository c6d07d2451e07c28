"""Gates with Tutel's parameters, drawn in Tutel's order. Each maps x [T, D] to logits [T, E]."""

import math

import torch
from torch import Tensor, nn

from moe_integrations._checks import check_int, check_number
from moe_integrations._toolkit.layers import cosine_logits, precise_linear

__all__ = ["CosineTopKGate", "LinearTopKGate"]


class _Gate(nn.Module):
    """Logits are always in at least fp32; `fp32_gate` only keeps the first weights in fp32."""

    def __init__(
        self, experts: int, k: int, fp32_gate: bool, capacity_factor: float, gate_noise: float
    ) -> None:
        super().__init__()
        check_int("k", k)
        check_number("capacity_factor", capacity_factor)
        check_number("gate_noise", gate_noise, 0)
        self.top_k, self.fp32_gate = min(k, experts), fp32_gate
        self.capacity_factor, self.gate_noise = capacity_factor, gate_noise


class _PreciseLinear(nn.Linear):
    """Its output is in at least fp32, whatever the input, the weight and autocast are."""

    def forward(self, input: Tensor) -> Tensor:
        y = precise_linear(input.reshape(-1, input.shape[-1]), self.weight, "auto")
        y = y if self.bias is None else y + self.bias
        return y.view(*input.shape[:-1], y.shape[1])


def _project(x: Tensor, linear: nn.Module) -> Tensor:
    """A program may have put a module of its own there, which needs its input in its dtype."""
    if not isinstance(linear, _PreciseLinear):
        x = x.to(next(linear.parameters(), x).dtype)
    return linear(x)


class LinearTopKGate(_Gate):
    def __init__(
        self,
        model_dim: int,
        num_global_experts: int,
        k: int = 1,
        fp32_gate: bool = False,
        capacity_factor: float = 1.0,
        gate_noise: float = 0.0,
    ) -> None:
        super().__init__(num_global_experts, k, fp32_gate, capacity_factor, gate_noise)
        dtype = torch.float32 if fp32_gate else None
        self.wg = _PreciseLinear(model_dim, num_global_experts, bias=False, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        return _project(x, self.wg)


class CosineTopKGate(_Gate):
    def __init__(
        self,
        model_dim: int,
        num_global_experts: int,
        k: int = 1,
        fp32_gate: bool = False,
        proj_dim: int = 256,
        init_t: float = 0.5,
        capacity_factor: float = 1.0,
        gate_noise: float = 0.0,
    ) -> None:
        super().__init__(num_global_experts, k, fp32_gate, capacity_factor, gate_noise)
        check_int("proj_dim", proj_dim)
        check_number("init_t", init_t, 1e-30)
        self.temperature = nn.Parameter(torch.tensor([-math.log(init_t)]))
        self.cosine_projector = _PreciseLinear(model_dim, proj_dim)
        # Tutel draws it twice, and a seed must lead to the same second draw.
        self.sim_matrix = nn.Parameter(torch.randn(proj_dim, num_global_experts).normal_(0, 0.01))

    def forward(self, x: Tensor) -> Tensor:
        projected = _project(x.reshape(-1, x.shape[-1]), self.cosine_projector)
        return cosine_logits(projected, self.sim_matrix.T, self.temperature, "auto")
