"""Conversations as tokens, by the tokenizer's chat template, and which of those are answers."""

import itertools
import os.path
from collections.abc import Iterator
from typing import Any

import numpy as np

from moe_recipes.corpus.conversations import Conversation, Message
from moe_recipes.corpus.tokenizer import PretrainedTokenizer, Tokenizer


class ChatTemplate:
    """`place` begins the error of a tokenizer that has none."""

    def __init__(self, tokenizer: Tokenizer, place: str) -> None:
        if not isinstance(tokenizer, PretrainedTokenizer) or not tokenizer.own.chat_template:
            raise ValueError(
                f"{place} is a conversation, but the model's tokenizer has no chat template; take "
                "an instruction-tuned model, or put a chat_template.jinja into the model's folder"
            )
        self.tokenizer = tokenizer

    def examples(self, chat: Conversation) -> Iterator[tuple[np.ndarray, list[range]]]:
        """Tokens, and where each answer is among them.

        An answer follows just what the model would be given to write it. So a conversation is
        several examples if the template rewrites earlier turns, as those that drop reasoning do.
        """
        texts: dict[str, list[tuple[int, int]]] = {}
        for answer in reversed(chat.answers):
            text, start = self._through(chat, answer)
            longer = next((other for other in texts if other.startswith(text)), text)
            texts.setdefault(longer, []).append((start, len(text)))
        for text, spans in texts.items():
            tokens = self.tokenizer.own(
                text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
            )
            starts, ends = np.array(tokens["offset_mapping"]).T
            inside = [np.flatnonzero((ends > start) & (starts < end)) for start, end in spans]
            yield np.array(tokens["input_ids"], np.int32), [range(i[0], i[-1] + 1) for i in inside]

    def question(self, text: str) -> list[int]:
        """The tokens after which the model answers a user's `text`."""
        rendered = self._render([{"role": "user", "content": text}], None, "--chat", True)
        return list(self.tokenizer.encode([rendered])[0])

    def ends(self) -> set[int]:
        """The tokens that end an answer."""
        turns = [{"role": role, "content": "a"} for role in ("user", "assistant")]
        tokens, _ = next(self.examples(Conversation(turns, [1], None, "--chat")))
        own = self.tokenizer.own
        added = own.added_tokens_decoder.keys()
        # Phi closes a turn with one token, and after a line feed the text with another.
        visible = (int(token) for token in tokens[::-1] if own.decode(token).strip())
        return {*itertools.takewhile(added.__contains__, visible), own.eos_token_id} - {None}

    def _through(self, chat: Conversation, answer: int) -> tuple[str, int]:
        """The text up to the end of an answer's closing token, and where the answer starts."""
        asked, prompt, text = (
            self._render(chat.messages[:end], chat.tools, chat.place, open_answer)
            for end, open_answer in ((answer, False), (answer, True), (answer + 1, False))
        )
        start, text = len(_common_start(prompt, text)), text.rstrip()
        if not len(_common_start(asked, prompt).rstrip()) <= start < len(text):
            raise ValueError(
                f"{chat.place} has an answer, message {answer + 1}, that the chat template does "
                "not write after its prompt"
            )
        return text, start

    def _render(self, messages: list[Message], tools: Any, place: str, open_answer: bool) -> str:
        try:
            return self.tokenizer.own.apply_chat_template(
                messages, tools=tools, add_generation_prompt=open_answer, tokenize=False
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(f"{place} does not fit the chat template: {error}") from error


def _common_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071
