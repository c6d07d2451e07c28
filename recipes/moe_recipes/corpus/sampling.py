"""Samples text from a checkpoint, in one process, with a key-value cache."""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from moe_recipes.corpus.tokenizer import restore_tokenizer
from moe_recipes.training.checkpoint import KEY, locate, read

_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

# (new tokens [1, n], a cache or None) -> (logits [1, n, vocabulary], the cache with those tokens)
Predictor = Callable[[Tensor, Any], tuple[Tensor, Any]]
# (a checkpoint's contents, the size of the vocabulary) -> its model. Each recipe has its own.
Loader = Callable[[dict[str, Any], int], Predictor]


@torch.inference_mode()
def sample(
    checkpoint: Path,
    loaders: dict[str, Loader],
    prompt: str = "",
    length: int = 300,
    temperature: float = 0.8,
    seed: int = 0,
) -> str:
    """`prompt` and `length` more tokens, safe to print. A temperature of 0 takes the likeliest."""
    if length < 0 or not temperature >= 0:
        raise ValueError(
            f"length is {length} and temperature {temperature}; both must be at least 0"
        )
    if not -(2**63) <= seed < 2**64:
        raise ValueError(f"seed is {seed}; it must fit in 64 bits")
    if re.search("[\ud800-\udfff]", prompt):
        raise ValueError("prompt has bytes that are not text in the terminal's encoding")
    contents = read(locate(checkpoint), weights=True)
    if (recipe := contents[KEY]["recipe"]) not in loaders:
        raise ValueError(f"{str(checkpoint)!r} is of the {recipe} recipe, which predicts no text")
    tokenizer = restore_tokenizer(contents[KEY]["tokenizer"])
    predict = loaders[recipe](contents, tokenizer.size)
    generator = torch.Generator().manual_seed(seed)

    def choose(logits: Tensor) -> int:
        logits = logits[: tokenizer.size].double()
        if not logits.isfinite().all():
            raise ValueError(f"the model in {str(checkpoint)!r} gives NaN; its training diverged")
        if temperature > 0:
            noise = torch.empty_like(logits).exponential_(generator=generator).log()
            logits = logits / temperature - noise
        return int(logits.argmax())

    given = [int(token) for token in tokenizer.encode([prompt])[0]]
    context = contents[KEY]["config"]["data"]["context"]
    new = islice(
        continuation(predict, given or tokenizer.separator or [0], context, choose), length
    )
    return _TERMINAL_CONTROLS.sub("\ufffd", tokenizer.decode([*given, *new]))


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
