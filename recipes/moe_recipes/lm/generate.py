"""Sampling text from a checkpoint."""

import re
from pathlib import Path

import torch

from moe_recipes.lm.checkpoint import load_decoder

_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@torch.inference_mode()
def generate(
    checkpoint: Path, prompt: str = "", length: int = 300, temperature: float = 0.8, seed: int = 0
) -> str:
    """`prompt` and `length` more bytes, safe to print. A temperature of 0 takes the likeliest."""
    if length < 0 or not temperature >= 0:
        raise ValueError(
            f"length is {length} and temperature {temperature}; both must be at least 0"
        )
    decoder, context = load_decoder(checkpoint)
    generator = torch.Generator().manual_seed(seed)
    start = b"" if prompt else b"\n"
    tokens = list(start + prompt.encode())
    for _ in range(length):
        logits = decoder(torch.tensor([tokens[-context:]]))[0, -1].double()
        if not logits.isfinite().all():
            raise ValueError(f"the model in {str(checkpoint)!r} gives NaN; its training diverged")
        if temperature > 0:
            logits = (
                logits / temperature
                - torch.empty_like(logits).exponential_(generator=generator).log()
            )
        tokens.append(int(logits.argmax()))
    return _TERMINAL_CONTROLS.sub("\ufffd", bytes(tokens[len(start) :]).decode(errors="replace"))
