"""What sharding the experts costs on two ranks, and what moving them gains."""

import copy
import functools
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table

from moe_integrations import (
    MoE,
    add_aux_loss,
    init_distributed,
    rebalance_experts,
    routing_stats,
    shard_experts,
)
from moe_integrations.experts import planner
from moe_integrations.experts.expert_map import ExpertMap
from moe_recipes.bench.link import nodes_for, run_on
from moe_recipes.bench.measure import fastest_seconds, seconds_of, warm_allocator
from moe_recipes.bench.recipe_step import step_seconds
from moe_recipes.bench.shapes import SHAPES
from moe_recipes.text import read_text
from moe_recipes.train import compose_recipe
from moe_recipes.training.run import quieten_lightning

_LM_STEPS = 50  # In a round, for each layout.
_LM_RUNS = {o: (f"lm with {o}, sharded", f"{o}, replicated") for o in ("muon", "adamw")}
_BUSY_SHARE = 0.9  # Of the assignments, for the experts that rank 0 starts with.
_LAYERS, _EXPERTS, _RANKS = 60, 256, 64  # For the time of planning.
_MODEL_RANKS, _CONTEXT, _WINDOWS = 8, 512, 4


def compare(link: int | None, **options: Any) -> None:
    with nodes_for(link) as nodes:
        seconds = run_on(nodes, 1, __name__, options)
    table = Table("step", "ms", "beside", "ms", "speed", box=None)
    for what, other in (*_LM_RUNS.values(), ("skewed layer, rebalanced", "in order")):
        ours, theirs = seconds[what], seconds[other]
        table.add_row(
            what, f"{1e3 * ours:.1f}", other, f"{1e3 * theirs:.1f}", f"{theirs / ours:.2f}"
        )
    start = ExpertMap.initial(_EXPERTS, _RANKS, 1)
    loads = np.random.default_rng(0).lognormal(0, 0.5, (_LAYERS, _EXPERTS))
    planning = seconds_of(lambda: [planner.balanced(start, load, 8, 1) for load in loads])
    table.caption = (
        f"Planning {_LAYERS} layers of {_EXPERTS} experts on {_RANKS} ranks: {planning:.2f} s"
    )
    Console(width=120).print(table)


def plan_for_model(name: str, text: Path) -> None:
    """Plans on the first part of `text`, and measures on its last."""
    from transformers import AutoTokenizer

    from moe_integrations.huggingface import from_pretrained

    model = from_pretrained(name, dtype=torch.float32).eval()
    tokens = AutoTokenizer.from_pretrained(name)(read_text(text))["input_ids"]
    part = _CONTEXT * _WINDOWS
    if len(tokens) < 2 * part:
        raise ValueError(f"{str(text)!r} has {len(tokens)} tokens; it needs {2 * part}")
    first, last = (_loads(model, own) for own in (tokens[:part], tokens[-part:]))
    start = ExpertMap.initial(len(first[0]), _MODEL_RANKS, 1)
    plans = [planner.balanced(start, load, _MODEL_RANKS, 1) for load in first]
    table = Table("experts", "mean over layers", "worst layer", "moved", box=None)
    table.caption = f"The busiest of {_MODEL_RANKS} ranks over the mean load."
    for what, maps in (("in order", [start] * len(plans)), ("rebalanced", plans)):
        busiest = [planner.imbalance(*pair) for pair in zip(maps, last, strict=True)]
        moved = np.mean([np.not_equal(one.owners, start.owners) for one in maps])
        table.add_row(what, f"{np.mean(busiest):.2f}", f"{max(busiest):.2f}", f"{moved:.0%}")
    Console(width=120).print(table)


@torch.no_grad()
def _loads(model: Any, tokens: list[int]) -> list[np.ndarray]:
    """[E] for each layer."""
    model.base_model(torch.tensor(tokens).view(_WINDOWS, _CONTEXT))
    return [stats["counts"].numpy() for stats in routing_stats(model).values()]


def _lm_seconds(optimizer: str, rounds: int, backend: str) -> dict[str, float]:
    """Two runs take turns, a step each, so that both meet the same noise from the machine."""
    names, threads = _LM_RUNS[optimizer], torch.get_num_threads()
    turns, failed = (threading.Semaphore(1), threading.Semaphore(0)), threading.Event()

    def pause(run: int) -> None:
        turns[1 - run].release()
        turns[run].acquire()
        if failed.is_set():
            raise RuntimeError("the other run has failed")

    def train(run: int, config: Any) -> float:
        turns[run].acquire()
        torch.set_num_threads(threads)
        config.accelerator.backend, config.layout.expert_parallel = backend, 2 - run
        try:
            return step_seconds(config, rounds * _LM_STEPS, functools.partial(pause, run))
        except BaseException:
            failed.set()
            raise
        finally:
            turns[1 - run].release()

    with ThreadPoolExecutor(2) as pool:
        seconds = pool.map(
            train, (0, 1), [compose_recipe([f"optimizer={optimizer}"]) for _ in names]
        )
        return dict(zip(names, seconds, strict=True))


def _skewed_seconds(rounds: int, backend: str) -> dict[str, float]:
    tokens, dim, hidden_dim, experts, k, activation, _ = SHAPES["coarse"]
    in_order = MoE(dim, hidden_dim, experts, k, activation=activation, backend=backend)
    shard_experts(in_order)
    rebalanced, x = copy.deepcopy(in_order), torch.randn(tokens // 2, dim, requires_grad=True)
    optimizer = torch.optim.SGD(in_order.parameters())  # A copy that nothing trains would move too.
    chances = torch.tensor([_BUSY_SHARE, 1 - _BUSY_SHARE]).repeat_interleave(experts // 2)
    ids = chances.expand(len(x), -1).multinomial(k)

    def step(layer: MoE) -> None:
        add_aux_loss(layer, layer(x, routing=ids).sum()).backward()
        layer.zero_grad()
        dist.barrier()  # The slower rank counts.

    step(rebalanced)
    rebalance_experts(rebalanced)
    del optimizer
    layers = {"skewed layer, rebalanced": rebalanced, "in order": in_order}
    return fastest_seconds({n: functools.partial(step, one) for n, one in layers.items()}, rounds)


def _run_rank(threads: int, rounds: int, backend: str) -> None:
    init_distributed("cpu")
    quieten_lightning()
    torch.set_num_threads(threads)
    seconds = _lm_seconds("muon", rounds, backend) | _lm_seconds("adamw", rounds, backend)
    warm_allocator()
    print(json.dumps(seconds | _skewed_seconds(rounds, backend)))
    dist.destroy_process_group()


if __name__ == "__main__":
    _run_rank(**json.loads(sys.argv[1]))
