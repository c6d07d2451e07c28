"""Text, as windows of bytes."""

import random
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Dataset

from moe_recipes.text import read_text

IGNORED = -100  # A target that counts in no loss.


def load_bytes(path: str | None, context: int) -> tuple[Tensor, Tensor]:
    """The text in UTF-8, as uint8: nine tenths for training, and the last for validation.

    With no file, it is Python's own reference text.
    """
    data = bytearray(("\n".join(topics.values()) if path is None else read_text(path)).encode())
    if len(data) < (least := 10 * (context + 1)):
        cause = f"too short: it has {len(data)} bytes" if data else "empty"
        raise ValueError(
            f"{path!r} is {cause}; data.context={context} needs at least {least} bytes"
        )
    held_out, tokens = len(data) // 10, torch.frombuffer(data, dtype=torch.uint8)
    return tokens[:-held_out], tokens[-held_out:]


class RandomWindows(Dataset[tuple[Tensor, Tensor]]):
    """One step's (inputs, targets), from places that depend only on the seed and on `step()`."""

    def __init__(
        self, tokens: Tensor, context: int, size: int, seed: int, step: Callable[[], int]
    ) -> None:
        self.tokens, self.context, self.size, self.seed, self.step = (
            tokens,
            context,
            size,
            seed,
            step,
        )

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        place = random.Random(f"{self.seed} {self.step()} {index}")
        start = place.randrange(len(self.tokens) - self.context)
        window = self.tokens[start : start + self.context + 1].long()
        return window[:-1], window[1:]


def consecutive_windows(tokens: Tensor, context: int) -> tuple[Tensor, Tensor]:
    """(inputs, targets), [windows, context], that predict each byte once."""
    padding = (0, -(len(tokens) - 1) % context)
    inputs = F.pad(tokens[:-1].long(), padding)
    targets = F.pad(tokens[1:].long(), padding, value=IGNORED)
    return inputs.view(-1, context), targets.view(-1, context)
