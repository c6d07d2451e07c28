"""The decoder: pre-norm blocks of rotary attention and an MoE layer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from moe_integrations import MoE, shard_experts
from moe_recipes.lm.config import ModelConfig
from moe_recipes.training.config import RouterConfig
from moe_recipes.training.router import build_moe

Cache = dict[nn.Module, tuple[Tensor, Tensor]]  # Each attention's keys and values so far.


class Attention(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        if dim % (2 * heads):
            raise ValueError(
                f"model.dim is {dim}; it must be a multiple of 2 × {heads} model.heads"
            )
        self.heads = heads
        self.qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.out = nn.Linear(dim, dim, bias=False)

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        """[batch, length, dim] -> the same"""
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        start = cache[self][0].shape[2] if cache and self in cache else 0
        q, k, mask = rotated(q, start), rotated(k, start), None
        if cache and start:
            k, v = (torch.cat(pair, dim=2) for pair in zip(cache[self], (k, v), strict=True))
            mask = x.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(start)
        if cache is not None:
            cache[self] = k, v
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        return self.out(y.transpose(1, 2).flatten(2))


def rotated(x: Tensor, start: int) -> Tensor:
    """Rotary position embedding of x [..., length, width], whose first position is `start`."""
    length, half = x.shape[-2], x.shape[-1] // 2
    rates = 10_000 ** -(torch.arange(half, device=x.device) / half)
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
    def __init__(self, config: ModelConfig, router: RouterConfig, backend: str) -> None:
        super().__init__()
        dim, hidden_dim, top_k = config.dim, config.hidden_dim, config.top_k
        self.attention_norm = nn.LayerNorm(dim)
        self.attention = Attention(dim, config.heads)
        self.moe_norm = nn.LayerNorm(dim)
        self.moe: nn.Module
        if config.num_experts:
            self.moe = build_moe(dim, hidden_dim, config.num_experts, top_k, router, backend)
        elif router == RouterConfig():
            self.moe = DenseMLP(dim, top_k * hidden_dim)  # As wide as a token's experts together.
        else:
            raise ValueError("model.num_experts is 0, so there is no router; leave its options out")

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        x = x + self.attention(self.attention_norm(x), cache)
        return x + self.moe(self.moe_norm(x))


class Decoder(nn.Module):
    def __init__(
        self, config: ModelConfig, router: RouterConfig, vocabulary: int, backend: str = "auto"
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, config.dim)
        self.blocks = nn.ModuleList(Block(config, router, backend) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.dim)
        self.head = nn.Linear(config.dim, vocabulary, bias=False)

    def forward(self, tokens: Tensor, cache: Cache | None = None) -> Tensor:
        """int64 [batch, length] -> the next token's logits, [batch, length, vocabulary]

        With a `cache`, at first {}, the tokens follow those of the earlier calls.
        """
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, cache)
        return self.head(self.norm(x))


def allocate(decoder: Decoder, sharding: dict[str, Any] | None) -> None:
    """Gives a decoder on the meta device the weights that its constructor would have drawn.

    With `sharding` it is a collective, and a rank allocates only its own experts.
    """
    if sharding is not None:
        shard_experts(decoder, **sharding)
    for module in decoder.to_empty(device="cpu").modules():
        if hasattr(module, "reset_parameters") and not isinstance(module, MoE):  # Its parts follow.
            module.reset_parameters()  # type: ignore[operator]
