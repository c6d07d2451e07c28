"""The exchange on a slow link: how much overlap hides, and what two levels save."""

import copy
import functools
import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table
from torch import Tensor

from moe_integrations import MoE, add_aux_loss, init_distributed, shard_experts
from moe_integrations.collectives.all_to_all import Route, send_rows
from moe_recipes.bench.link import bytes_over_link, run_on, two_nodes
from moe_recipes.bench.measure import fastest_seconds, warm_allocator
from moe_recipes.bench.shapes import shape_of

CHUNKS = 4
_TIMES = ("compute", "exchange", "serial", "overlap")
_LEVELS = ("1 level", "2 levels")


def compare(link: int, shapes: Sequence[str], dtypes: Sequence[str], **options: Any) -> None:
    caption = (
        f"Forward and backward at {link} Mbit/s. Times: one rank a node, {CHUNKS} chunks; "
        "hidden = (serial - overlap) / min(compute, exchange). MiB between nodes: two ranks a node."
    )
    columns = [*(f"{name} ms" for name in _TIMES), "hidden", *(f"{name} MiB" for name in _LEVELS)]
    table = Table("shape", "dtype", *columns, caption=caption, box=None)
    with two_nodes(link) as nodes:
        for shape in shapes:
            for dtype in dtypes:
                job = {"shape": shape, "dtype": dtype, **options}
                with Console(stderr=True).status(f"{shape}, {dtype}"):
                    seconds, sent = run_on(nodes, 1, __name__, job), run_on(nodes, 2, __name__, job)
                saved = seconds["serial"] - seconds["overlap"]
                hidden = saved / min(seconds["compute"], seconds["exchange"])
                times = [f"{1000 * seconds[name]:.0f}" for name in _TIMES]
                sizes = [f"{sent[name] / 2**20:.1f}" for name in _LEVELS]
                table.add_row(shape, dtype, *times, f"{hidden:.0%}", *sizes)
    Console(width=120).print(table)


def _step(layer: MoE, x: Tensor, **options: Any) -> None:
    add_aux_loss(layer, layer(x, **options).sum()).backward()
    x.grad = None
    layer.zero_grad()
    dist.barrier()  # The slower rank counts.


def _times(whole: MoE, x: Tensor, rounds: int) -> dict[str, float]:
    """Compute alone is the unsharded layer, and the exchange alone its four all-to-alls."""
    shard_experts(sharded := copy.deepcopy(whole), dist.get_world_size())
    owners = whole.router(x, None, whole.top_k).ids * 2 // whole.num_experts
    send = torch.stack([(owners == rank).any(1).sum() for rank in range(2)])
    dist.all_to_all_single(receive := torch.empty_like(send), send)
    rows = x.new_zeros(int(send.sum()), x.shape[1])

    def exchange() -> None:
        for _ in range(2):
            route = Route(send.tolist(), receive.tolist())
            send_rows(send_rows([rows], route, None)(), route, None, homeward=True)()
        dist.barrier()

    steps: dict[str, Callable[[], object]] = {
        "compute": functools.partial(_step, whole, x),
        "exchange": exchange,
        "serial": functools.partial(_step, sharded, x, chunks=1),
        "overlap": functools.partial(_step, sharded, x, chunks=CHUNKS),
    }
    return fastest_seconds(steps, rounds)


def _bytes(whole: MoE, x: Tensor) -> dict[str, int]:
    sent, ranks = {}, dist.get_world_size()
    for name, node in zip(_LEVELS, (None, ranks // 2), strict=True):
        shard_experts(
            layer := copy.deepcopy(whole), ranks, two_level=bool(node), ranks_per_node=node
        )
        dist.barrier()
        before = bytes_over_link()
        dist.barrier()
        _step(layer, x)
        sent[name] = bytes_over_link() - before
        dist.barrier()
    return sent


def _run_rank(shape: str, dtype: str, threads: int, rounds: int, backend: str) -> None:
    world, sizes, kind = init_distributed("cpu"), shape_of(shape), getattr(torch, dtype)
    warm_allocator()
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    layer = MoE(*sizes[1:5], activation=sizes.activation, backend=backend, dtype=kind)
    torch.manual_seed(1 + world.rank)
    x = torch.randn(sizes.tokens, sizes.model_dim, dtype=kind, requires_grad=True)
    print(json.dumps(_times(layer, x, rounds) if world.size == 2 else _bytes(layer, x)))
    dist.destroy_process_group()


if __name__ == "__main__":
    _run_rank(**json.loads(sys.argv[1]))
