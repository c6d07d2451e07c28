"""Experts with Tutel's parameters, drawn in Tutel's order, and computed by our kernels."""

import math
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from moe_backends import MLPParameters, Plan
from moe_backends._torch import hooks_of
from moe_integrations._checks import check_int
from moe_integrations._toolkit.layers import MLP, autocast, for_slices
from moe_integrations._toolkit.ranks import Slices

__all__ = ["FusedExpertsNetwork", "LlamaFFNNetwork"]

_FUSED = {F.relu: "relu", torch.relu: "relu", F.gelu: "gelu", F.silu: "silu"}
_FUSED_MODULES = {"ReLU()": "relu", "GELU(approximate='none')": "gelu", "SiLU()": "silu"}


def _kernel_name(function: Any) -> str | None:
    """The name of an activation that the kernels have."""
    if type(function) in (nn.ReLU, nn.GELU, nn.SiLU):
        return _FUSED_MODULES.get(repr(function))
    return _FUSED.get(function)


class _WithActivationFn(MLP):
    """Runs fused while `activation_fn`, which programs may replace, is one that has a kernel."""

    _kernels: Mapping[str | None, str]
    skip_expert = False

    def __init__(self) -> None:
        super().__init__(self._by_function, 0.0, "auto")

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "activation_fn":
            self.activation = self._kernels.get(_kernel_name(value), self._by_function)

    def _by_function(self, pre: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor, ctx: Any, *others: Any) -> Tensor:
        """Tutel's call: x [local experts, slots, D] and the layer -> [local experts, slots, D_out].

        A collective if the experts are sliced. With a plan for `ctx`, it is the call of an `MLP`.
        """
        if isinstance(ctx, Plan | Tensor):
            return super().forward(x, ctx, *others)
        if self.skip_expert:
            return x
        slices = None
        if self.sharded_count != 1:
            group = ctx.placement.group("slices")
            slices = Slices(ctx.shard.piece, ctx.shard.slices, True, group)
        counts = torch.full((len(x),), x.shape[1], device=x.device)
        rows = super().forward(autocast(x.flatten(0, 1)), counts, None, slices)
        return rows.unflatten(0, x.shape[:2])


def takes_tokens(experts: nn.Module) -> bool:
    """Whether nothing of a program's waits for Tutel's call, so that none needs to be padded."""
    own = getattr(experts.forward, "__func__", None) is _WithActivationFn.forward
    return own and not experts.skip_expert and not hooks_of(experts)


class FusedExpertsNetwork(_WithActivationFn):
    """Tutel's `ffn`: activation_fn(x W1ᵀ + b1) W2 + b2."""

    _kernels = MappingProxyType({name: name for name in ("relu", "gelu", "silu")})

    def __init__(
        self,
        model_dim: int,
        hidden_size_per_expert: int,
        num_experts_per_device: int = 1,
        sharded_count: int = 1,
        activation_fn: Callable[[Tensor], Tensor] | None = None,
        activation_fn_with_self: Callable[[Tensor, nn.Module], Tensor] | None = None,
        output_dim: int | None = None,
        has_fc1_bias: bool = True,
        has_fc2_bias: bool = True,
        *,
        local_experts: int | None = None,  # Tutel 0.3's name for `num_experts_per_device`.
    ) -> None:
        num_experts_per_device = local_experts or num_experts_per_device
        if activation_fn is not None and activation_fn_with_self is not None:
            raise ValueError("activation_fn and activation_fn_with_self are both given; give one")
        if activation_fn is None and activation_fn_with_self is None:
            activation_fn = F.relu
        super().__init__()
        check_int("hidden_size_per_expert", hidden_size_per_expert)
        if hidden_size_per_expert % sharded_count:
            raise ValueError(
                f"hidden_size_per_expert is {hidden_size_per_expert}; "
                f"it must be a multiple of the {sharded_count} ranks that share an expert"
            )
        self.activation_fn: Any = activation_fn
        self.activation_fn_with_self = activation_fn_with_self
        self.model_dim, self.output_dim = model_dim, output_dim or model_dim
        self.hidden_size_per_expert, self.sharded_count = hidden_size_per_expert, sharded_count
        self.local_experts = num_experts_per_device
        self.hidden_size = hidden_size_per_expert // sharded_count

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(num_experts_per_device, *shape))

        self.batched_fc1_w = parameter(self.hidden_size, model_dim)
        self.batched_fc2_w = parameter(self.hidden_size, self.output_dim)
        self.batched_fc1_bias = parameter(self.hidden_size) if has_fc1_bias else None
        width = math.ceil(self.output_dim / sharded_count)
        self.batched_fc2_bias = parameter(width) if has_fc2_bias else None
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        biases = self.batched_fc1_bias, self.batched_fc2_bias
        sizes = (self.model_dim, self.hidden_size), (self.hidden_size, self.output_dim)
        for expert in range(self.local_experts):
            weights = self.batched_fc1_w[expert], self.batched_fc2_w[expert].T
            for weight, bias, size in zip(weights, biases, sizes, strict=True):
                drawn = nn.Linear(*size, bias=bias is not None)
                weight.copy_(drawn.weight)
                if bias is not None:
                    bias[expert] = drawn.bias[: bias.shape[1]]

    def _by_function(self, pre: Tensor) -> Tensor:
        if self.activation_fn_with_self is None:
            return self.activation_fn(pre)
        return self.activation_fn_with_self(pre, self)

    def tensors(self, slices: Slices | None) -> MLPParameters:
        biases = self.batched_fc1_bias, self.batched_fc2_bias
        own = MLPParameters(self.batched_fc1_w, self.batched_fc2_w.mT, *biases)
        return for_slices(own, 1, slices)


class LlamaFFNNetwork(_WithActivationFn):
    """Tutel's `llama_ffn`: (activation_fn(x A) · x B) C, each stored flat.

    A slice is a run of the flat array, which computes nothing alone, so slices are always gathered.
    """

    _kernels = MappingProxyType({"silu": "swiglu", "gelu": "geglu"})

    def __init__(
        self,
        model_dim: int,
        hidden_size_per_expert: int,
        num_experts_per_device: int,
        sharded_count: int,
        activation_fn: Callable[[Tensor], Tensor] = F.silu,
    ) -> None:
        super().__init__()
        check_int("hidden_size_per_expert", hidden_size_per_expert)
        self.activation_fn, self.sharded_count = activation_fn, sharded_count
        self._sizes = num_experts_per_device, model_dim, hidden_size_per_expert
        length = math.ceil(math.prod(self._sizes) / sharded_count)
        self.W_fc1 = nn.Parameter(torch.empty(length))
        self.W_fc2 = nn.Parameter(torch.empty(length))
        self.W_fc3 = nn.Parameter(torch.empty(length))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for flat in (self.W_fc1, self.W_fc2, self.W_fc3):
            nn.init.normal_(flat, 0, 0.01)

    def _by_function(self, pre: Tensor) -> Tensor:
        gate, linear = pre.chunk(2, dim=1)
        return self.activation_fn(gate) * linear

    def tensors(self, slices: Slices | None) -> MLPParameters:
        own: list[Tensor] = [self.W_fc1, self.W_fc2, self.W_fc3]
        flats = own if slices is None else slices.gather(own)
        return llama_parameters(flats, *self._sizes)


def llama_parameters(
    flats: list[Tensor], experts: int, model_dim: int, hidden_dim: int
) -> MLPParameters:
    """The three flat arrays, perhaps padded at the end, as our two weights."""
    gate, linear, down = (flat.flatten()[: experts * model_dim * hidden_dim] for flat in flats)
    halves = [half.view(experts, model_dim, hidden_dim) for half in (gate, linear)]
    return MLPParameters(torch.cat(halves, dim=2).mT, down.view(experts, hidden_dim, model_dim).mT)


class PaddedExperts(nn.Module):
    """Our protocol round a `custom` module, which takes ([local experts, slots, ...], layer)."""

    def __init__(self, experts: nn.Module, run: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.experts, self._run = experts, run

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        slots = max(int(counts.max()), 1)
        taken = torch.arange(slots, device=rows.device) < counts[:, None]
        padded = rows.new_zeros(*taken.shape, rows.shape[1]).index_put((taken,), rows)
        return self._run(padded).flatten(2)[taken]
