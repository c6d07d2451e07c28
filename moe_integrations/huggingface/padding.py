"""Takes a model's attention mask to the `MoE` layers that have replaced its MLPs.

A block gives its MLP nothing but the hidden states. So the mask travels among the keywords for the
attention, which activation checkpointing keeps for the repeated call, and is handed over there.
"""

import functools
from typing import Any

from torch import Tensor, nn

from moe_integrations.huggingface.counting import counted_tokens

_KEY = "counted_tokens"
Call = tuple[tuple[Any, ...], dict[str, Any]]


def leave_padding_out(base_model: Any) -> None:
    """Padding is still computed, as in the dense model, but counts in no statistic or loss."""
    base_model.register_forward_pre_hook(_send, with_kwargs=True)
    for block in base_model.layers:
        hand_over = functools.partial(_hand_over, block.mlp)
        block.self_attn.register_forward_pre_hook(hand_over, with_kwargs=True)
        block.mlp.register_forward_pre_hook(_receive, with_kwargs=True)


def _send(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    given = dict(zip(("input_ids", "attention_mask"), args, strict=False)) | kwargs
    tokens, mask = given.get("input_ids"), given.get("attention_mask")
    if tokens is None and (tokens := given.get("inputs_embeds")) is None:
        return None
    rows, length = tokens.shape[:2]
    # With a cache, the mask covers the earlier tokens too.
    fits = isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[1] >= length
    counted = counted_tokens(mask[:, -length:] if fits else None, rows * length, tokens.device)  # type: ignore[index]
    return None if counted is None else (args, kwargs | {_KEY: counted.view(rows, length)})


def _hand_over(mlp: nn.Module, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    vars(mlp)[_KEY] = kwargs.get(_KEY)
    return args, {name: value for name, value in kwargs.items() if name != _KEY}


def _receive(mlp: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    counted, vars(mlp)[_KEY] = vars(mlp).get(_KEY), None
    return None if counted is None else (args, {"counted": counted.to(args[0].device)} | kwargs)
