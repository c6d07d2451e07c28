"""The layer's own experts: the routed ones and the shared one."""

from typing import Any

import torch
from torch import Tensor, nn

from moe_backends import MLPParameters
from moe_integrations.collectives.dtensors import distributed_like, is_dtensor, local
from moe_integrations.collectives.slices import Slices
from moe_integrations.experts.expert_map import Shard, ShardSpec
from moe_integrations.experts.mlp import MLP, Activation
from moe_integrations.experts.quantization import quantization_of, show_shapes
from moe_integrations.ops.gate import precise_linear
from moe_integrations.ops.library import autocast
from moe_integrations.ops.tokens import sort


class _OwnMLP(MLP):
    """Holds `w_in`, `w_out` and perhaps `bias_in` and `bias_out`, after `leading` dimensions."""

    def __init__(
        self,
        leading: tuple[int, ...],
        dims: tuple[int, int, int],
        *,
        activation: Activation,
        bias: bool,
        dropout: float,
        backend: str,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__(activation, dropout, backend)
        self.model_dim, self.hidden_dim, self.output_dim = dims
        for name, (shape, _) in self._shapes_and_fan_in().items():
            self.register_parameter(name, None)
            if bias or name.startswith("w_"):
                empty = torch.empty(*leading, *shape, device=device, dtype=dtype)
                self.register_parameter(name, nn.Parameter(empty))

    def _shapes_and_fan_in(self) -> dict[str, tuple[tuple[int, ...], int]]:
        pre_dim = self.halves * self.hidden_dim
        return {
            "w_in": ((pre_dim, self.model_dim), self.model_dim),
            "w_out": ((self.output_dim, self.hidden_dim), self.hidden_dim),
            "bias_in": ((pre_dim,), self.model_dim),
            "bias_out": ((self.output_dim,), self.hidden_dim),
        }

    def _drawn(self, seed: int) -> dict[str, Tensor]:
        """One whole expert, distributed as `nn.Linear` is."""
        device = self.w_in.device
        generator = torch.Generator(device).manual_seed(seed)
        return {
            name: torch.empty(shape, device=device, dtype=torch.float32).uniform_(
                -(fan_in**-0.5), fan_in**-0.5, generator=generator
            )
            for name, (shape, fan_in) in self._shapes_and_fan_in().items()
            if getattr(self, name) is not None
        }

    def extra_repr(self) -> str:
        how = quantization_of(self)
        stored = f"{how.format} {list(how.shapes[0])}" if how else list(self.w_in.shape)
        return f"w_in={stored}, activation={self.activation!r}"


def draw_seed() -> int:
    """One draw from the global generator, however many experts are made from it."""
    return int(torch.randint(2**62, (), device="cpu"))


class RoutedExperts(_OwnMLP):
    """`num_experts` MLPs, or the `shard` of them that this rank holds."""

    def __init__(self, num_experts: int, dims: tuple[int, int, int], **options: object) -> None:
        super().__init__((num_experts,), dims, **options)  # type: ignore[arg-type]
        self.num_experts, self.shard = num_experts, Shard(range(num_experts))
        self.reset_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        show_shapes(self)

    def specs(self, experts: int) -> dict[str, ShardSpec]:
        sliced = {"w_in": (1, self.halves), "w_out": (2, 1), "bias_in": (1, self.halves)}
        return {
            name: ShardSpec((experts, *shape), *sliced.get(name, (1, 1)))
            for name, (shape, _) in self._shapes_and_fan_in().items()
            if getattr(self, name) is not None
        }

    @torch.no_grad()
    def reset_parameters(self, seed: int | None = None) -> None:
        """Each expert has a seed of its own, so it starts the same in every layout."""
        if not has_values(self.w_in):
            return
        if quantization_of(self) is not None:
            raise ValueError(
                "Quantised experts cannot be drawn anew; call dequantize_experts first"
            )
        seed = draw_seed() if seed is None else seed
        specs, own_slice = self.specs(1), self.shard._replace(experts=range(1))
        own = {name: getattr(self, name) for name in specs}
        own = {name: local(p).new_empty(p.shape) if is_dtensor(p) else p for name, p in own.items()}
        for slot, expert in enumerate(self.shard.experts):
            for name, whole in self._drawn(seed + expert).items():
                own[name][slot] = specs[name].take(whole[None], own_slice)[0]
        for name, tensor in own.items():
            if is_dtensor(parameter := getattr(self, name)):
                parameter.copy_(distributed_like(parameter, tensor))


class SharedExpert(_OwnMLP):
    """One MLP for every real token; if `gated`, times sigmoid(x · `gate`)."""

    def __init__(self, dims: tuple[int, int, int], gated: bool, **options: object) -> None:
        super().__init__((), dims, **options)  # type: ignore[arg-type]
        self.gate = nn.Parameter(self.w_in.new_empty(1, self.model_dim)) if gated else None
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if not has_values(self.w_in):
            return
        for name, whole in self._drawn(draw_seed()).items():
            getattr(self, name).copy_(distributed_like(getattr(self, name), whole))
        if self.gate is not None:
            self.gate.zero_()

    def tensors(self, slices: Slices | None) -> MLPParameters:
        biases = (None if bias is None else bias[None] for bias in (self.bias_in, self.bias_out))
        return MLPParameters(self.w_in[None], self.w_out[None], *biases)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:  # type: ignore[override]
        """x [T, D], mask [T] -> [T, D_out]"""
        real = x.new_ones(x.shape[0], dtype=torch.bool) if mask is None else mask
        plan = sort(real.long()[:, None] - 1, 1, None, self.backend)
        gate = None if self.gate is None else precise_linear(x, self.gate, self.backend).sigmoid()
        return super().forward(autocast(x), plan, gate)


def has_values(tensor: Tensor) -> bool:
    """False on the meta device, and for fake tensors, whose storage is there."""
    return local(tensor).untyped_storage().device.type != "meta"
