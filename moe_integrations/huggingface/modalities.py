"""Blocks with experts for text and others for images, as in ERNIE 4.5 VL."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from moe_integrations._patching import Around, patch
from moe_integrations.parallel.tensors import sharded_layers


def keep_in_step(model: nn.Module) -> None:
    for block in model.modules():
        if {"text_moe", "vision_moe"} <= dict(block.named_children()).keys():
            patch(block, forward=Around(_forward))


def _forward(
    block: Any,
    own: Callable[..., tuple[Tensor, Tensor]],
    hidden_states: Tensor,
    moe_mm_token_type_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Collective. The block's own skips its experts for images in a batch of text alone.

    Another rank may need them, and then this one calls them with no tokens.
    """
    layers, kinds = sharded_layers(block.vision_moe), moe_mm_token_type_ids
    if not layers:
        return own(hidden_states, kinds)
    has_images = kinds is not None and bool(kinds.any())
    any_has_images = layers[0][0].exchange.most_tokens(hidden_states.new_empty(int(has_images)))
    y, logits = own(hidden_states, kinds)
    if any_has_images and not has_images:
        y = y + block.vision_moe(hidden_states.flatten()[:0])[0].sum()
    return y, logits
