"""A corpus as the (inputs, targets) of next-token prediction."""

from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Dataset

from moe_recipes.corpus.cache import cached_tokens, encoded
from moe_recipes.corpus.config import TextConfig
from moe_recipes.corpus.documents import pieces_of
from moe_recipes.corpus.sources import without
from moe_recipes.corpus.tokenizer import Tokenizer

IGNORED = -100  # A target that counts in no loss.


class Windows(Dataset[tuple[Tensor, Tensor]]):
    """(inputs, targets), each int64 [context], from every `stride`-th token. The last is padded."""

    def __init__(self, tokens: np.ndarray, context: int, stride: int) -> None:
        self.tokens, self.context = tokens, context
        self.starts = range(0, len(tokens) - context + stride - 1, stride)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        start = self.starts[index]
        window = torch.from_numpy(self.tokens[start : start + self.context + 1].astype(np.int64))
        padding = (0, self.context + 1 - len(window))
        return F.pad(window[:-1], padding), F.pad(window[1:], padding, value=IGNORED)


def load_windows(
    data: TextConfig, tokenizer: Tokenizer, stride: int = 1
) -> tuple[Windows, Windows]:
    """For training, every `stride`-th window; for validation, those that predict each token once.

    Without `data.val_path`, the last tenth is held out, or `data.val_tokens` if that is less. With
    no `data.path`, the text is Python's own reference.
    """
    if data.val_tokens < 2:
        raise ValueError(f"data.val_tokens is {data.val_tokens}; it must be at least 2")
    if data.val_path is None:
        tokens = _tokens_of(data.path, 10 * (data.context + 1), data, tokenizer)
        split = len(tokens) - min(len(tokens) // 10, data.val_tokens)
        tokens, held_out = tokens[:split], tokens[split:]
    else:
        tokens = _tokens_of(without(data.path, data.val_path), data.context + 1, data, tokenizer)
        held_out = _tokens_of(data.val_path, 2, data, tokenizer)
    return Windows(tokens, data.context, stride), Windows(held_out, data.context, data.context)


def _tokens_of(path: Any, least: int, data: TextConfig, tokenizer: Tokenizer) -> np.ndarray:
    if path is None:
        tokens = np.concatenate(list(encoded(pieces_of(["\n".join(topics.values())]), tokenizer)))
    else:
        tokens = cached_tokens(path, data.field, tokenizer, data.cache_dir, data.encoding)
    if len(tokens) < least:
        cause = f"too short: it has {len(tokens)} tokens" if len(tokens) else "empty"
        raise ValueError(
            f"{path or 'the default text'!r} is {cause}; data.context={data.context} needs "
            f"at least {least} tokens"
        )
    return tokens
