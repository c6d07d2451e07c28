"""A transformers model from end to end: one copy of the weights, with our experts and stock's."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from moe_integrations.huggingface.experts import is_experts
from moe_integrations.huggingface.layer import IMPLEMENTATION
from moe_recipes.bench import compare
from moe_recipes.bench.measure import check_outputs, seconds_of
from moe_recipes.bench.results import MODEL_HEADER, ModelCase, Result, Timing
from moe_recipes.corpus.tokenizer import PretrainedTokenizer, Tokenizer
from moe_recipes.errors import first_sentence

TOKENS = {"prompt": 512, "generation": 16, "training": 256}


def run(
    name: str, dtypes: Sequence[str], threads: Sequence[int], rounds: int, output: Path | None
) -> None:
    """`name` is a folder, or a model on the Hub. None of its own code is run."""
    config, device = sparse_config(name), compare.device_for("auto")
    ids, text = prompt_of(name, config.vocab_size)
    compare.prepare(output)
    setting, found = f"{compare.setting_of(device, 'auto')}, on {text}", []
    print(f"{setting}.\nA speed-up is ours over that peer.\n{MODEL_HEADER}", flush=True)
    for dtype in dict.fromkeys(dtypes):
        for result in _measure(name, dtype, ids.to(device), threads, rounds):
            print(result, flush=True)
            found.append(result)
    if output:
        compare.save(found, setting, output)


def sparse_config(name: str) -> Any:
    """It reads no weights, so that a model that will not do is refused before they are fetched."""
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except (OSError, ValueError) as error:
        reason = first_sentence(error)
        raise ValueError(f"--model is {name!r}, which does not load: {reason}") from error
    if not any(map(is_experts, model.modules())):
        raise ValueError(
            f"--model is {name!r}, which has no experts that transformers can switch; "
            "give a sparse model such as Mixtral, OLMoE or Granite MoE"
        )
    config = config.get_text_config()
    if (most := getattr(config, "max_position_embeddings", math.inf)) < TOKENS["prompt"]:
        raise ValueError(
            f"--model is {name!r}, which takes {most} tokens; the prompt has {TOKENS['prompt']}"
        )
    return config


def prompt_of(name: str, vocabulary: int) -> tuple[Tensor, str]:
    """Ids [1, the prompt's tokens], and what they are. Random ids would be routed too evenly."""
    prose = " ".join(f"{topics['objects']} {topics['execmodel']}".split())
    try:
        ids, kind = PretrainedTokenizer(name).encode([prose])[0], "English text"
    except ValueError:
        ids = []
    if len(ids) < TOKENS["prompt"]:  # For a folder with no tokenizer, transformers may make one up.
        ids, kind = Tokenizer().encode([prose])[0].tolist(), "bytes of text, with no tokenizer"
    return torch.tensor([ids[: TOKENS["prompt"]]]) % vocabulary, kind


def _measure(
    name: str, dtype: str, ids: Tensor, thread_counts: Sequence[int], rounds: int
) -> Iterator[Result]:
    loading = dict[str, Any](dtype=getattr(torch, dtype), trust_remote_code=False)
    model: Any = AutoModelForCausalLM.from_pretrained(name, **loading)
    model.to(ids.device)
    contenders = _contenders(model)

    def switch(contender: str) -> None:
        model.set_experts_implementation(contenders[contender])

    torch.set_num_threads(max(thread_counts))
    with torch.no_grad():
        switch("ours")
        logits = model(ids[:, : TOKENS["training"]]).logits
        for peer in list(contenders)[1:]:
            switch(peer)
            check_outputs(peer, logits, model(ids[:, : TOKENS["training"]]).logits, model.dtype)
    for threads in dict.fromkeys(thread_counts):
        torch.set_num_threads(threads)
        for mode, step in steps_of(model, ids).items():
            model.train(mode == "training")
            seconds = _race(step, list(contenders), rounds, switch)
            timings = {contender: Timing(1e3 * time) for contender, time in seconds.items()}
            yield Result(ModelCase(name, mode, TOKENS[mode], dtype, threads), timings)


def _race(
    step: Callable[[], None], names: list[str], rounds: int, switch: Callable[[str], None]
) -> dict[str, float]:
    """Each one's fastest round, after a warm-up. The switch between them is not timed."""

    def timed(name: str) -> float:
        switch(name)
        return seconds_of(step)

    for name in names:
        timed(name)
    seconds = {name: timed(name) for name in names}
    for name in _in_the_race(seconds) * (rounds - 1):
        seconds[name] = min(seconds[name], timed(name))
    return seconds


def _in_the_race(seconds: dict[str, float]) -> list[str]:
    """Ours, and each peer that may yet be the fastest. Eager's training step can take minutes."""
    best = min(time for name, time in seconds.items() if name != "ours")
    return [name for name, time in seconds.items() if name == "ours" or time < 3 * best]


def _contenders(model: Any) -> dict[str, str]:
    """Each one's `experts_implementation`. On a CPU, stock's default is `grouped_mm`."""
    sizes = [n for each in filter(is_experts, model.modules()) for n in each.down_proj.shape[1:]]
    usable = {
        "grouped_mm": math.gcd(*sizes) * model.dtype.itemsize % 16 == 0,
        "eager": True,
        "auto": model.device.type != "cpu",
    }
    return {"ours": IMPLEMENTATION} | {name: name for name in filter(usable.get, usable)}


def steps_of(model: Any, ids: Tensor) -> dict[str, Callable[[], None]]:
    """Generation starts from one token, so that each of its passes is a decoding step."""
    return {
        "prompt": functools.partial(_generate, model, ids, 1),
        "generation": functools.partial(_generate, model, ids[:, :1], TOKENS["generation"]),
        "training": functools.partial(_train, model, ids[:, : TOKENS["training"]]),
    }


def _generate(model: Any, ids: Tensor, count: int) -> None:
    greedy, exactly = {"do_sample": False, "num_beams": 1}, {"min_new_tokens": count}
    mask = torch.ones_like(ids)
    model.generate(ids, attention_mask=mask, max_new_tokens=count, **exactly, **greedy)
    torch.get_device_module(ids.device).synchronize()


def _train(model: Any, ids: Tensor) -> None:
    model(ids, labels=ids, use_cache=False).loss.backward()
    model.zero_grad()
    torch.get_device_module(ids.device).synchronize()
