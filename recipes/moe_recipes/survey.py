"""Runs a pretrained model over a text, for `moe report MODEL --text FILE`."""

import itertools
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from moe_integrations import record_routing
from moe_integrations.layer.observe import routed_layers
from moe_recipes.corpus.documents import pieces_in
from moe_recipes.corpus.sources import Source, sources_of
from moe_recipes.corpus.tokenizer import PretrainedTokenizer
from moe_recipes.errors import first_sentence
from moe_recipes.report.record import Record, Window
from moe_recipes.report.runs import Run
from moe_recipes.training.preferences import preferred_tokens

_CONTEXT = 512


def survey(name: str, text: Path, most_tokens: int) -> Run:
    """The routing of the text's first tokens, as a run of one window."""
    files, tokenizer = sources_of(text), PretrainedTokenizer(name)
    tokens = torch.tensor(_first_tokens(files, tokenizer, most_tokens))
    if not len(tokens):
        raise ValueError(f"--text is {str(text)!r}, which has no text")
    model = _load(name)
    context = min(_CONTEXT, getattr(model.config, "max_position_embeddings", _CONTEXT))
    start = time.monotonic()
    with torch.no_grad(), record_routing(model) as recorded:
        for window in tqdm(tokens.split(context), "Reading", leave=False, disable=None):
            model.base_model(window[None].to(model.device), use_cache=False)
    seconds = time.monotonic() - start

    # Text does not reach a layer that is for images.
    chosen = {layer: torch.cat(calls).cpu() for layer, calls in recorded.items() if calls}
    experts = max(layer.num_experts for layer in routed_layers(model).values())
    counts = np.stack([ids[ids >= 0].bincount(minlength=experts) for ids in chosen.values()])
    record = Record(
        layers=list(chosen),
        windows=[Window(0, 1, seconds, len(tokens), 0.0, 0, counts)],
        preferences=[
            preferred_tokens(tokens, ids, experts, tokenizer.label) for ids in chosen.values()
        ],
    )
    return Run(name, {"text": text.name, "tokens": len(tokens)}, record, is_survey=True)


def _first_tokens(files: list[Source], tokenizer: PretrainedTokenizer, most: int) -> list[int]:
    tokens: list[int] = []
    for piece in itertools.chain.from_iterable(pieces_in(file, "text") for file in files):
        tokens += tokenizer.separator if tokens and piece.opens_document else []
        tokens += tokenizer.encode([piece.text])[0]
        if len(tokens) >= most:
            break
    return tokens[:most]


def _load(name: str) -> Any:
    from moe_integrations.huggingface import from_pretrained  # transformers is optional.

    try:
        model = from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        reason = first_sentence(error)
        raise ValueError(f"cannot load a sparse model from {name!r}: {reason}") from error
    return model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
