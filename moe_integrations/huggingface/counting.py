"""Which tokens of a call count in its balance loss: neither padding, nor rows that only fill up."""

import contextlib
from types import SimpleNamespace

import torch
from torch import Tensor

from moe_integrations._patching import patch

_call = SimpleNamespace(real_share=None)


def counting_rows(real_share: float) -> contextlib.ExitStack:
    """Inside, all ranks make the same calls, and only this first share of a batch's rows counts."""
    return patch(_call, real_share=real_share)


def ranks_are_in_step() -> bool:
    return _call.real_share is not None


def counted_tokens(
    attention_mask: Tensor | None, tokens: int, device: torch.device
) -> Tensor | None:
    """bool [tokens], or None if all count. The mask has an element for each token."""
    counted = None if attention_mask is None else attention_mask.flatten().to(device, torch.bool)
    if _call.real_share in (None, 1):
        return counted
    real = torch.arange(tokens, device=device) < round(tokens * _call.real_share)
    return real if counted is None else real & counted
