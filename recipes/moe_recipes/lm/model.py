"""The decoder: pre-norm blocks of rotary attention and an MoE layer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from moe_integrations import MoE, shard_experts
from moe_recipes.lm.config import ModelConfig
from moe_recipes.training.config import RouterConfig
from moe_recipes.training.router import build_moe

NORM_EPS, ROTARY_BASE = 1e-5, 10_000
_NORMS = {"rms": nn.RMSNorm, "layer": nn.LayerNorm}

Cache = dict[nn.Module, tuple[Tensor, Tensor]]  # Each attention's keys and values so far.


class Attention(nn.Module):
    def __init__(self, dim: int, heads: int, kv_heads: int) -> None:
        super().__init__()
        if dim % (2 * heads):
            raise ValueError(
                f"model.dim is {dim}; it must be a multiple of 2 × {heads} model.heads"
            )
        if heads % kv_heads:
            raise ValueError(f"model.kv_heads is {kv_heads}; it must divide {heads} model.heads")
        self.head_dim, self.is_grouped = dim // heads, kv_heads < heads
        self.widths = [dim, kv_heads * self.head_dim, kv_heads * self.head_dim]
        self.qkv = nn.Linear(dim, sum(self.widths), bias=False)
        self.out = nn.Linear(dim, dim, bias=False)

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        """[batch, length, dim] -> the same"""
        parts = self.qkv(x).split(self.widths, dim=2)
        q, k, v = (part.unflatten(2, (-1, self.head_dim)).transpose(1, 2) for part in parts)
        start = cache[self][0].shape[2] if cache and self in cache else 0
        q, k, mask = rotated(q, start), rotated(k, start), None
        if cache and start:
            k, v = (torch.cat(pair, dim=2) for pair in zip(cache[self], (k, v), strict=True))
            mask = x.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(start)
        if cache is not None:
            cache[self] = k, v
        y = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, enable_gqa=self.is_grouped
        )
        return self.out(y.transpose(1, 2).flatten(2))


def rotated(x: Tensor, start: int) -> Tensor:
    """Rotary position embedding of x [..., length, width], whose first position is `start`."""
    length, half = x.shape[-2], x.shape[-1] // 2
    rates = ROTARY_BASE ** -(torch.arange(half, device=x.device) / half)
    angles = torch.arange(start, start + length, device=x.device)[:, None] * rates
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)


class DenseMLP(nn.Module):
    def __init__(self, dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.up = nn.Linear(dim, 2 * hidden_dim, bias=False)
        self.down = nn.Linear(hidden_dim, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.up(x).chunk(2, dim=-1)
        return self.down(F.silu(gate) * value)


class Block(nn.Module):
    def __init__(self, config: ModelConfig, build_mlp: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.attention_norm = _NORMS[config.norm](config.dim, NORM_EPS)
        self.attention = Attention(config.dim, config.heads, config.kv_heads or config.heads)
        self.moe_norm = _NORMS[config.norm](config.dim, NORM_EPS)
        self.moe = build_mlp()

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        x = x + self.attention(self.attention_norm(x), cache)
        return x + self.moe(self.moe_norm(x))


class Decoder(nn.Module):
    recomputes = False  # Whether backward runs each block again, in place of keeping its tensors.

    def __init__(
        self, config: ModelConfig, router: RouterConfig, vocabulary: int, backend: str = "auto"
    ) -> None:
        super().__init__()
        _check(config, router)

        def mlp(layer: int) -> nn.Module:
            if layer < config.dense_layers or not config.num_experts:
                return DenseMLP(config.dim, config.dense_hidden_dim)
            sizes = config.dim, config.hidden_dim, config.num_experts, config.top_k
            return build_moe(*sizes, router, backend, shared_hidden_dim=config.shared_hidden_dim)

        self.embedding = nn.Embedding(vocabulary, config.dim)
        self.blocks = nn.ModuleList(Block(config, partial(mlp, n)) for n in range(config.layers))
        self.norm = _NORMS[config.norm](config.dim, NORM_EPS)
        self.head = nn.Linear(config.dim, vocabulary, bias=False)

    def forward(self, tokens: Tensor, cache: Cache | None = None) -> Tensor:
        """int64 [batch, length] -> the next token's logits, [batch, length, vocabulary]

        With a `cache`, at first {}, the tokens follow those of the earlier calls.
        """
        x = self.embedding(tokens)
        for block in self.blocks:
            if self.recomputes and self.training:
                x = checkpoint(block, x, cache, use_reentrant=False)
            else:
                x = block(x, cache)
        return self.head(self.norm(x))


def _check(config: ModelConfig, router: RouterConfig) -> None:
    if config.norm not in _NORMS:
        raise ValueError(f"model.norm is {config.norm!r}; it must be one of {list(_NORMS)}")
    if config.dense_layers >= config.layers:
        raise ValueError(
            f"model.dense_layers is {config.dense_layers}; it must be below {config.layers} "
            "model.layers. model.num_experts=0 makes all of them dense"
        )
    if not config.num_experts and router != RouterConfig():
        raise ValueError("model.num_experts is 0, so there is no router; leave its options out")


def allocate(decoder: Decoder, sharding: dict[str, Any] | None) -> None:
    """Gives a decoder on the meta device the weights that its constructor would have drawn.

    With `sharding` it is a collective, and a rank allocates only its own experts.
    """
    if sharding is not None:
        shard_experts(decoder, **sharding)
    for module in decoder.to_empty(device="cpu").modules():
        if hasattr(module, "reset_parameters") and not isinstance(module, MoE):  # Its parts follow.
            module.reset_parameters()  # type: ignore[operator]
