"""fairseq's transformer layers, with an MoE where they have a feed-forward network."""

import functools
from typing import Any

from fairseq.modules.transformer_layer import (
    TransformerDecoderLayerBase,
    TransformerEncoderLayerBase,
)
from torch import Tensor, nn

from moe_backends._torch import PlainLoading
from moe_integrations._patching import patch
from moe_integrations.fairseq.layer import MoELayer


class _Block(nn.Module):
    """The stock forward computes fc2(dropout(activation(fc1(x)))). Here fc2 is all of that."""

    moe_layer: MoELayer

    def replace_feed_forward(self, layer: MoELayer) -> None:
        self.fc1 = self.activation_fn = self.activation_dropout_module = self.fc2 = nn.Identity()
        self.moe_layer = layer

    def _stock_forward(self, padding: Tensor | None, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(self, "moe_layer"):
            return super().forward(*args, **kwargs)
        with patch(self, fc2=functools.partial(self.moe_layer, padding=padding)):
            return super().forward(*args, **kwargs)


class EncoderBlock(PlainLoading, _Block, TransformerEncoderLayerBase):
    """0.12.2 keeps an unused copy of each weight for a fast path. DDP would wait for them."""

    def __init__(self, cfg: Any) -> None:
        super().__init__(cfg)
        for name, _ in list(self.named_parameters(recurse=False)):
            delattr(self, name)

    def forward(self, x: Tensor, encoder_padding_mask: Tensor | None, **kwargs: Any) -> Any:
        return self._stock_forward(encoder_padding_mask, x, encoder_padding_mask, **kwargs)


class DecoderBlock(_Block, TransformerDecoderLayerBase):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._stock_forward(kwargs.get("self_attn_padding_mask"), *args, **kwargs)
