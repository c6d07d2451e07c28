"""Conversations as the (inputs, targets) of next-token prediction, with only answers as targets."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from moe_recipes.corpus.chat_template import ChatTemplate
from moe_recipes.corpus.config import TextConfig
from moe_recipes.corpus.conversations import conversations_in
from moe_recipes.corpus.sources import without
from moe_recipes.corpus.tokenizer import Tokenizer
from moe_recipes.corpus.windows import IGNORED
from moe_recipes.text import tell

PADDING = -1  # An input that is no token.


class Example(NamedTuple):
    tokens: np.ndarray
    is_answer: np.ndarray


class Chats(Dataset[tuple[Tensor, Tensor]]):
    """(inputs, targets), each int64 [length], of any length up to the context."""

    def __init__(self, conversations: Sequence[list[Example]]) -> None:
        self.examples = list(itertools.chain(*conversations))

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        tokens, is_answer = map(torch.from_numpy, self.examples[index])
        return tokens[:-1].long(), tokens.long().where(is_answer, IGNORED)[1:]

    def mean_length(self) -> int:
        return round(sum(len(example.tokens) - 1 for example in self.examples) / len(self))


def padded(rows: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """A batch as long as its longest row."""
    inputs, targets = map(list, zip(*rows, strict=True))
    return pad_sequence(inputs, True, PADDING), pad_sequence(targets, True, IGNORED)


def load_chats(data: TextConfig, tokenizer: Tokenizer) -> tuple[Chats, Chats, dict[str, int]]:
    """Those for training and for validation, and counts of the answers.

    Without `data.val_path`, the last tenth of the conversations is held out, or as many as have
    `data.val_tokens`.
    """
    if data.val_path is not None:
        kept, counts = _read(without(data.path, data.val_path), 1, data, tokenizer)
        held_out, _ = _read(data.val_path, 1, data, tokenizer)
        return Chats(kept), Chats(held_out), counts
    kept, counts = _read(data.path, 2, data, tokenizer)
    last_tenth = reversed(kept[-max(len(kept) // 10, 1) :])
    sizes = itertools.accumulate(sum(len(e.tokens) for e in chat) for chat in last_tenth)
    split = len(kept) - max(sum(size <= data.val_tokens for size in sizes), 1)
    return Chats(kept[:split]), Chats(kept[split:]), counts


def _read(
    path: Any, least: int, data: TextConfig, tokenizer: Tokenizer
) -> tuple[list[list[Example]], dict[str, int]]:
    """The examples of each conversation, and counts of the answers."""
    kept: list[list[Example]] = []
    answers, cut, lost, most = 0, [], 0, data.context + 1
    for chat in conversations_in(path, data.encoding):
        examples = []
        for tokens, spans in ChatTemplate(tokenizer, chat.place).examples(chat):
            answers += len(spans)
            cut += [chat.place for span in spans if span.stop > most]
            lost += sum(span.start >= most for span in spans)
            is_answer = np.zeros(len(tokens), bool)
            is_answer[list(itertools.chain(*spans))] = True
            if len(learned := np.flatnonzero(is_answer[:most])):
                examples.append(Example(tokens[: learned[-1] + 1], is_answer[: learned[-1] + 1]))
        kept += [examples] if examples else []
    if len(kept) < least:
        raise ValueError(
            f"{path!r} needs at least {least} conversations with an answer that starts within "
            f"data.context={data.context} tokens; it has {len(kept)}"
        )
    if cut:
        tell(
            f"data.context={data.context} cuts off {len(cut)} of {answers} answers, {lost} of them "
            f"wholly. The first is in {cut[0].rstrip(',')}."
        )
    return kept, {"answers": answers, "answers_cut": len(cut)}
