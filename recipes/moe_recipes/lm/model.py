"""The decoder: pre-norm blocks of rotary attention and an MoE layer."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from moe_integrations import MoE
from moe_recipes.lm.config import ModelConfig

VOCABULARY = 256  # Bytes.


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

    def forward(self, x: Tensor) -> Tensor:
        """[batch, length, dim] -> the same"""
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        return self.out(y.transpose(1, 2).flatten(2))


def rotated(x: Tensor) -> Tensor:
    """Rotary position embedding of x [..., length, width]."""
    length, half = x.shape[-2], x.shape[-1] // 2
    rates = 10_000 ** -(torch.arange(half, device=x.device) / half)
    angles = torch.arange(length, device=x.device)[:, None] * rates
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(config.dim)
        self.attention = Attention(config.dim, config.heads)
        self.moe_norm = nn.LayerNorm(config.dim)
        self.moe = MoE(
            config.dim, config.hidden_dim, config.num_experts, config.top_k, backend=config.backend
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.moe(self.moe_norm(x))


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, config.dim)
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.layers)))
        self.norm = nn.LayerNorm(config.dim)
        self.head = nn.Linear(config.dim, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """int64 [batch, length] -> the next byte's logits, [batch, length, VOCABULARY]"""
        return self.head(self.norm(self.blocks(self.embedding(tokens))))
