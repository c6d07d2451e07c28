"""A transformers model with its experts in each format: perplexity, memory and speed."""

import itertools
import math
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

from moe_integrations.huggingface import from_pretrained
from moe_recipes.bench import compare as layer_comparison
from moe_recipes.bench.measure import fastest_seconds
from moe_recipes.bench.model import TOKENS, prompt_of, sparse_config, steps_of
from moe_recipes.corpus.tokenizer import PretrainedTokenizer
from moe_recipes.training.summary import peak_memory_bytes

WINDOW, MOST_WINDOWS = TOKENS["prompt"], 16
_ROW = "  {:<10}{:>12}{:>10}{:>18}{:>22}"


class Figures(NamedTuple):
    perplexity: float | None
    peak_mib: float  # Above what the libraries take, while loading and generating.
    prompt_rate: float  # Tokens a second.
    generation_rate: float


def compare(
    name: str,
    formats: Sequence[str],
    dtypes: Sequence[str],
    thread_counts: Sequence[int],
    rounds: int,
    text: Path | None,
) -> None:
    """Each format has a new process, so that the peak of memory is its own."""
    prompt, _ = prompt_of(name, sparse_config(name).vocab_size)
    windows = None if text is None else _windows_of(name, text)
    device = layer_comparison.device_for("auto")
    context = multiprocessing.get_context("forkserver")  # A spawned one would inherit our peak.
    print(f"{layer_comparison.setting_of(device, 'auto')}.")
    print(_ROW.format("experts", "perplexity", "peak MiB", "prompt tokens/s", "generated tokens/s"))
    for dtype, threads in itertools.product(dtypes, thread_counts):
        print(f"{name}, {dtype}, {threads} thread{'s' * (threads > 1)}", flush=True)
        for format in dict.fromkeys([None, *formats]):
            with ProcessPoolExecutor(1, context) as process:
                arguments = name, format, dtype, device, threads, rounds, prompt, windows
                perplexity, peak, *rates = process.submit(measure, *arguments).result()
            cells = "" if perplexity is None else f"{perplexity:.3f}", f"{peak:.0f}"
            print(
                _ROW.format(format or "as stored", *cells, *map("{:.1f}".format, rates)), flush=True
            )


def _windows_of(name: str, text: Path) -> Tensor:
    """[windows, WINDOW], from the start of the text."""
    ids = PretrainedTokenizer(name).encode([text.read_text("utf-8")])[0]
    if (count := min(len(ids) // WINDOW, MOST_WINDOWS)) == 0:
        raise ValueError(f"--text has {len(ids)} tokens; it must have {WINDOW} or more")
    return torch.tensor(ids[: count * WINDOW]).view(count, WINDOW)


@torch.no_grad()
def measure(
    name: str,
    format: str | None,
    dtype: str,
    device: torch.device,
    threads: int,
    rounds: int,
    prompt: Tensor,
    windows: Tensor | None,
) -> Figures:
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(threads)
    libraries = peak_memory_bytes(device)
    loading = dict[str, Any](dtype=getattr(torch, dtype), trust_remote_code=False)
    model = from_pretrained(name, quantize=format, **loading).to(device)
    steps, modes = steps_of(model, prompt.to(device)), ("prompt", "generation")
    seconds = fastest_seconds({mode: steps[mode] for mode in modes}, rounds)
    peak = (peak_memory_bytes(device) - libraries) / 2**20
    perplexity = None if windows is None else _perplexity(model, windows.to(device))
    return Figures(perplexity, peak, *(TOKENS[mode] / seconds[mode] for mode in modes))


def _perplexity(model: Any, windows: Tensor) -> float:
    """As llama.cpp has it: the first half of each window is only context."""
    losses = []
    for window in windows:
        logits = model(window[None], use_cache=False, logits_to_keep=WINDOW // 2).logits[0, :-1]
        losses.append(F.cross_entropy(logits.float(), window[-len(logits) :]).item())
    return math.exp(sum(losses) / len(losses))
