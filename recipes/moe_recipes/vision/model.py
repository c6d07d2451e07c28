"""The vision transformer: pre-norm blocks of attention and an MoE layer, over patches."""

import torch
from torch import Tensor, nn

from moe_recipes.training.router import build_moe
from moe_recipes.vision.config import VisionConfig


class Block(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        model, backend = config.model, config.accelerator.backend
        self.attention_norm = nn.LayerNorm(model.dim)
        self.attention = nn.MultiheadAttention(model.dim, model.heads, batch_first=True)
        self.moe_norm = nn.LayerNorm(model.dim)
        self.moe = build_moe(
            model.dim, model.hidden_dim, model.num_experts, model.top_k, config.router, backend
        )

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        x = x + self.attention(normed, normed, normed, need_weights=False)[0]
        return x + self.moe(self.moe_norm(x))


class VisionTransformer(nn.Module):
    def __init__(self, config: VisionConfig, channels: int, patches: int, classes: int) -> None:
        super().__init__()
        dim, patch = config.model.dim, config.model.patch
        self.embedding = nn.Conv2d(channels, dim, patch, stride=patch)
        self.positions = nn.Parameter(0.2 * torch.randn(patches, dim))
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.model.layers)))
        self.norm = nn.LayerNorm(dim)
        self.head = nn.Linear(dim, classes)

    def forward(self, pixels: Tensor) -> Tensor:
        """uint8 [batch, channels, size, size] -> logits [batch, classes]"""
        x = self.embedding(pixels.to(self.positions.dtype) / 127.5 - 1).flatten(2).mT
        return self.head(self.norm(self.blocks(x + self.positions)).mean(1))
