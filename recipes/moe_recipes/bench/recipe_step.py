"""A whole step of the `lm` recipe on two ranks, with each kind of compression."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from rich.console import Console
from rich.table import Table

from moe_integrations import init_distributed
from moe_recipes.bench.link import nodes_for, run_on
from moe_recipes.lm.config import LMConfig
from moe_recipes.lm.module import LanguageModel
from moe_recipes.train import compose_recipe
from moe_recipes.training.run import quieten_lightning, strategy_for

_UNTIMED, _INTERVAL = 8, 8  # The first steps hold the warm-up, and 0/1 Adam's short intervals.
_LAYOUTS = {"replicated": 1, "sharded": 2}
_METHODS: dict[str, tuple[str, list[str]]] = {
    "fp32": ("adamw", []),
    "fp16": ("adamw", ["compression.reduce_dtype=fp16"]),
    "1-bit Adam": ("onebit_adam", ["optimizer.freeze_step=4"]),
    "1-bit LAMB": ("onebit_lamb", ["optimizer.freeze_step=4"]),
    "0/1 Adam": ("zero_one_adam", ["optimizer.var_freeze_step=4", "optimizer.local_step_scaler=1"]),
    "bf16 exchange": ("adamw", ["compression.exchange_dtype=bf16"]),
    "fp8 exchange": ("adamw", ["compression.exchange_dtype=fp8"]),
}


def compare(link: int | None, **options: Any) -> None:
    where = "on loopback" if link is None else f"at {link} Mbit/s"
    caption = f"The mean ms of a step {where}, after any warm-up."
    table = Table("method", *(f"{name} experts" for name in _LAYOUTS), caption=caption, box=None)
    with nodes_for(link) as nodes:
        seconds = run_on(nodes, 1, __name__, options)
    for method, row in seconds.items():
        table.add_row(
            method, *(f"{1000 * row[name]:.0f}" if name in row else "" for name in _LAYOUTS)
        )
    Console(width=120).print(table)


class _Stopwatch(pl.Callback):
    def __init__(self, pause: Callable[[], None]) -> None:
        self.seconds: list[float] = []
        self._pause, self._threads = pause, torch.get_num_threads()

    def on_train_start(self, *_: Any) -> None:
        torch.set_num_threads(self._threads)  # Lightning gives a node's only rank all its cores.
        self._start = time.perf_counter()

    def on_train_batch_end(self, *_: Any) -> None:
        self.seconds.append(time.perf_counter() - self._start)
        self._pause()
        self._start = time.perf_counter()


def step_seconds(config: LMConfig, steps: int, pause: Callable[[], None] = lambda: None) -> float:
    """Collective. The mean of `steps`. It calls `pause` after each, and does not count that."""
    trainer = pl.Trainer(
        accelerator="cpu",
        num_nodes=2,
        devices=1,
        strategy=strategy_for(config),
        plugins=TorchElasticEnvironment(),
        max_steps=_UNTIMED + steps,
        gradient_clip_val=config.trainer.gradient_clip_val,
        limit_val_batches=0,
        callbacks=[watch := _Stopwatch(pause)],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    pl.seed_everything(config.seed, verbose=False)
    trainer.fit(LanguageModel(config))
    return sum(watch.seconds[_UNTIMED:]) / steps


def _run_rank(threads: int, rounds: int, backend: str) -> None:
    init_distributed("cpu")
    quieten_lightning()
    torch.set_num_threads(threads)
    seconds: dict[str, dict[str, float]] = {method: {} for method in _METHODS}
    for method, (optimizer, overrides) in _METHODS.items():
        for layout, owners in _LAYOUTS.items():
            config = compose_recipe([f"optimizer={optimizer}", *overrides])
            config.accelerator.backend, config.layout.expert_parallel = backend, owners
            if owners > 1 or config.compression.exchange_dtype is None:
                seconds[method][layout] = step_seconds(config, rounds * _INTERVAL)
    print(json.dumps(seconds))
    dist.destroy_process_group()


if __name__ == "__main__":
    _run_rank(**json.loads(sys.argv[1]))
