"""Samples text from a checkpoint, in one process, with a key-value cache."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_recipes.corpus.chat_template import ChatTemplate
from moe_recipes.corpus.tokenizer import Tokenizer, restore_tokenizer
from moe_recipes.training.checkpoint import KEY, locate, read

_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

# (new tokens [1, n], a cache or None) -> (logits [1, n, vocabulary], the cache with those tokens)
Predictor = Callable[[Tensor, Any], tuple[Tensor, Any]]
# (a checkpoint's contents, the size of the vocabulary) -> its model. Each recipe has its own.
Loader = Callable[[dict[str, Any], int], Predictor]


class TextModel(NamedTuple):
    predict: Predictor
    tokenizer: Tokenizer
    context: int


def from_checkpoint(checkpoint: Path, loaders: dict[str, Loader]) -> TextModel:
    contents = read(locate(checkpoint), weights=True)
    if (recipe := contents[KEY]["recipe"]) not in loaders:
        raise ValueError(f"{str(checkpoint)!r} is of the {recipe} recipe, which predicts no text")
    tokenizer = restore_tokenizer(contents[KEY]["tokenizer"])
    context = contents[KEY]["config"]["data"]["context"]
    return TextModel(loaders[recipe](contents, tokenizer.size), tokenizer, context)


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 takes the likeliest token. The results are safe to print."""

    prompt: str = ""
    length: int = 300
    temperature: float = 0.8
    seed: int = 0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if self.length < 0 or not self.temperature >= 0:
            raise ValueError(
                f"length is {self.length} and temperature {self.temperature}; "
                "both must be at least 0"
            )
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top-p is {self.top_p}; it must be above 0 and at most 1")
        if not -(2**63) <= self.seed < 2**64:
            raise ValueError(f"seed is {self.seed}; it must fit in 64 bits")
        if re.search("[\ud800-\udfff]", self.prompt):
            raise ValueError("prompt has bytes that are not text in the terminal's encoding")

    def text(self, model: TextModel, source: Path) -> str:
        """`prompt` and `length` more tokens."""
        tokenizer = model.tokenizer
        given = [int(token) for token in tokenizer.encode([self.prompt])[0]]
        new = self._following(given or tokenizer.separator or [0], model, source)
        return _printable(tokenizer.decode([*given, *new]))

    def answer(self, model: TextModel, source: Path) -> str:
        """The assistant's answer to `prompt`, of at most `length` tokens."""
        template = ChatTemplate(model.tokenizer, "--chat")
        new = self._following(template.question(self.prompt), model, source, template.ends())
        return _printable(model.tokenizer.decode(new))

    @torch.inference_mode()
    def _following(
        self, given: list[int], model: TextModel, source: Path, ends: Collection[int] = ()
    ) -> list[int]:
        generator = torch.Generator().manual_seed(self.seed)

        def choose(logits: Tensor) -> int:
            logits = logits[: model.tokenizer.size].double()
            if not logits.isfinite().all():
                raise ValueError(f"the model in {str(source)!r} gives NaN; its training diverged")
            if self.temperature > 0:
                noise = torch.empty_like(logits).exponential_(generator=generator).log()
                logits = nucleus(logits / self.temperature, self.top_p) - noise
            return int(logits.argmax())

        tokens = islice(continuation(model.predict, given, model.context, choose), self.length)
        return list(takewhile(lambda token: token not in ends, tokens))


def sample(
    checkpoint: Path,
    loaders: dict[str, Loader],
    prompt: str = "",
    length: int = 300,
    temperature: float = 0.8,
    seed: int = 0,
) -> str:
    sampling = Sampling(prompt, length, temperature, seed)
    return sampling.text(from_checkpoint(checkpoint, loaders), checkpoint)


def nucleus(logits: Tensor, top_p: float) -> Tensor:
    """-inf for all but the fewest of the likeliest tokens whose probabilities reach `top_p`."""
    if top_p == 1:
        return logits
    probabilities, order = logits.softmax(0).sort(descending=True)
    return logits.index_fill(0, order[probabilities.cumsum(0) - probabilities >= top_p], -torch.inf)


def _printable(text: str) -> str:
    return _TERMINAL_CONTROLS.sub("\ufffd", text)


def continuation(
    predict: Predictor, tokens: list[int], context: int, choose: Callable[[Tensor], int]
) -> Iterator[int]:
    """The tokens that follow. When the cache holds a whole context, it restarts from half of it."""
    window, cache = tokens[-context:], None
    while True:
        logits, cache = predict(torch.tensor([window if cache is None else window[-1:]]), cache)
        window.append(token := choose(logits[0, -1]))
        yield token
        if len(window) > context:
            window, cache = window[-max(context // 2, 1) :], None


def load_weights(model: nn.Module, contents: dict[str, Any], prefix: str) -> None:
    state = contents["state_dict"]
    model.eval().load_state_dict({name.removeprefix(prefix): state[name] for name in state})
