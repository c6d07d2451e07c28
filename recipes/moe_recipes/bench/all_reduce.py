"""The compressed all-reduces beside gloo's in fp32, on two ranks."""

import functools
import json
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table

from moe_integrations import init_distributed
from moe_integrations.collectives import OneBitAllReduce, half_all_reduce
from moe_recipes.bench.link import nodes_for, run_on
from moe_recipes.bench.measure import fastest_seconds, warm_allocator

MEBIBYTES = 64


def compare(link: int | None, **options: Any) -> None:
    where = "on loopback" if link is None else f"at {link} Mbit/s"
    table = Table("method", "ms", "speed-up", caption=f"{MEBIBYTES} MiB {where}", box=None)
    with nodes_for(link) as nodes:
        seconds = run_on(nodes, 1, __name__, {"numel": MEBIBYTES * 2**18, **options})
    for name, taken in seconds.items():
        table.add_row(name, f"{1000 * taken:.1f}", f"{seconds['fp32'] / taken:.2f}")
    Console(width=120).print(table)


def _run_rank(numel: int, threads: int, rounds: int, backend: str) -> None:
    world = init_distributed("cpu")
    warm_allocator()
    torch.set_num_threads(threads)
    torch.manual_seed(world.rank)
    methods: dict[str, Callable[[torch.Tensor], object]] = {
        "fp32": dist.all_reduce,
        "fp16": half_all_reduce,
        "bf16": functools.partial(half_all_reduce, dtype=torch.bfloat16),
        "1-bit": lambda tensor: reducer(tensor, out=tensor),
    }
    reducer = OneBitAllReduce(numel, backend=backend)

    def timed(method: Callable[[torch.Tensor], object], tensor: torch.Tensor) -> None:
        method(tensor)
        dist.barrier()  # The slower rank counts.

    steps = {name: functools.partial(timed, m, torch.randn(numel)) for name, m in methods.items()}
    print(json.dumps(fastest_seconds(steps, rounds)))
    dist.destroy_process_group()


if __name__ == "__main__":
    _run_rank(**json.loads(sys.argv[1]))
