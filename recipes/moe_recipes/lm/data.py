"""Text, as windows of bytes."""

import random
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import charset_normalizer
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Dataset

MAX_FILE_BYTES = 256 * 2**20
IGNORED = -100  # A target that counts in no loss.


def read_text(path: str | None) -> str:
    """The file's text, with LF line ends; with no file, Python's own reference text."""
    if path is None:
        return "\n".join(topics.values())
    if not Path(path).is_file():
        raise ValueError(f"data.path is {path!r}, but there is no such file")
    if (size := Path(path).stat().st_size) > MAX_FILE_BYTES:
        raise ValueError(f"{path!r} has {size} bytes; the limit is {MAX_FILE_BYTES} (256 MiB)")
    text = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if text is None:
        raise ValueError(f"{path!r} is not text in UTF-8, UTF-16 or Windows-1252")
    return str(text).replace("\r\n", "\n").replace("\r", "\n")


def load_bytes(path: str | None, context: int) -> tuple[Tensor, Tensor]:
    """The text in UTF-8, as uint8: nine tenths for training, and the last for validation."""
    data = bytearray(read_text(path).encode())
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
