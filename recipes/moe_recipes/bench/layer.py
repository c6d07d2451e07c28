"""The layer beside transformers' block: the same weights and input, interleaved in one process."""

from collections.abc import Sequence
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

import moe_backends
from moe_integrations import MoE, add_aux_loss, record_routing
from moe_recipes.bench.measure import fastest_seconds, saved_bytes, warm_allocator
from moe_recipes.bench.peers import transformers_block
from moe_recipes.bench.shapes import SHAPES, Shape

_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}  # Of the largest output.
_COLUMNS = (
    "shape",
    "dtype",
    "ours ms",
    "transformers ms",
    "speed-up",
    "ours MiB",
    "transformers MiB",
)


def compare(
    shapes: Sequence[str], dtypes: Sequence[str], threads: int, rounds: int, backend: str
) -> None:
    torch.set_num_threads(threads)
    kernels, allocator = (
        moe_backends.select("cpu", backend),
        "warm" if warm_allocator() else "default",
    )
    caption = (
        f"{kernels.name} ({kernels.describe()}), threads: {threads}, {allocator} allocator. "
        "Forward and backward, but forward only for decode. MiB is memory saved for backward."
    )
    table, progress = Table(*_COLUMNS, caption=caption, box=None), Console(stderr=True)
    for name in shapes:
        for dtype in dtypes:
            with progress.status(f"{name}, {dtype}"):
                table.add_row(
                    name, dtype, *_measure(SHAPES[name], getattr(torch, dtype), rounds, backend)
                )
    Console(width=100).print(table)


def _measure(shape: Shape, dtype: torch.dtype, rounds: int, backend: str) -> list[str]:
    torch.manual_seed(0)
    ours = MoE(*shape[1:5], activation=shape.activation, backend=backend, dtype=dtype)
    contenders = {"ours": ours, "transformers": transformers_block(ours, shape)}
    x = torch.randn(1, shape.tokens, shape.model_dim, dtype=dtype, requires_grad=shape.training)
    dy = torch.randn_like(x)
    check_agreement(ours, contenders["transformers"], x)

    def step(module: nn.Module) -> None:
        y = module(x)
        if shape.training:
            add_aux_loss(module, (y * dy).sum()).backward()
            x.grad = None
            module.zero_grad()

    with torch.set_grad_enabled(shape.training):
        steps: Any = {
            name: lambda module=module: step(module) for name, module in contenders.items()
        }
        seconds = fastest_seconds(steps, rounds if shape.training else 4 * rounds)
        saved = [saved_bytes(module, x) / 2**20 for module in contenders.values()]
    times = [f"{1000 * value:.1f}" for value in seconds.values()]
    return [
        *times,
        f"{seconds['transformers'] / seconds['ours']:.2f}x",
        *(f"{s:.1f}" for s in saved),
    ]


@torch.no_grad()
def check_agreement(ours: MoE, peer: Any, x: Tensor) -> None:
    """Raises unless the outputs agree.

    In bf16 the peer rounds its logits, so it sends near ties elsewhere. Those tokens are compared
    on the peer's choice.
    """
    their_ids, theirs = peer.gate(x)[2], peer(x).float()
    with record_routing(ours) as recorded:
        mine = ours(x)
    alike = (recorded[""][0].sort().values == their_ids.sort().values).all(1)
    mine = mine.where(alike[:, None], ours(x, routing=their_ids)).float()
    error, share = (mine - theirs).abs().max() / theirs.abs().max(), alike.float().mean()
    if not (error <= _TOLERANCE[x.dtype] and share >= 0.75):
        raise ValueError(
            f"the outputs differ by {error:.1e}, and {share:.0%} of tokens are routed alike"
        )
