"""The layer beside its peers: the same weights and input, interleaved in one process.

It needs nothing but torch, so that it runs on a borrowed GPU as it is.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import moe_backends
from moe_integrations import MoE, add_aux_loss, record_routing
from moe_recipes.bench.measure import fastest_seconds, saved_bytes, warm_allocator
from moe_recipes.bench.peers import peers_of
from moe_recipes.bench.shapes import SHAPES, Shape

_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}  # Of the largest output.
_ROW = "{:<8}{:<10}{:<14}{:>9}{:>10}{:>11}"


def compare(
    shapes: Sequence[str], dtypes: Sequence[str], threads: int, rounds: int, backend: str
) -> None:
    """On the GPU, if there is one and `backend` is not for the CPU."""
    torch.set_num_threads(threads)
    device = torch.accelerator.current_accelerator(check_available=True)
    named = moe_backends.registered().get(backend)
    if device is None or (named and named.device_type == "cpu"):
        device = torch.device("cpu")
    kernels, setting = moe_backends.select(device, backend), f"on {device.type}"
    if device.type == "cpu":
        setting = f"threads: {threads}, {'warm' if warm_allocator() else 'default'} allocator"
    print(f"{kernels.name} ({kernels.describe()}), {setting}.")
    print("Forward and backward, but forward only for decode. A speed-up is ours over that peer.")
    print(_ROW.format("shape", "dtype", "layer", "ms", "speed-up", "saved MiB"))
    for name in shapes:
        for dtype in dtypes:
            for row in _measure(SHAPES[name], device, getattr(torch, dtype), rounds, backend):
                print(_ROW.format(name, dtype, *row), flush=True)


def _measure(
    shape: Shape, device: torch.device, dtype: torch.dtype, rounds: int, backend: str
) -> list[list[str]]:
    torch.manual_seed(0)
    placed: dict[str, Any] = {"device": device, "dtype": dtype}
    ours = MoE(*shape[1:5], activation=shape.activation, backend=backend, **placed)
    x = torch.randn(1, shape.tokens, shape.model_dim, requires_grad=shape.training, **placed)
    dy, peers = torch.randn_like(x), peers_of(ours, shape)
    for peer in peers.values():
        check_agreement(ours, peer, x)
    contenders = {"ours": ours} | peers

    def step(module: nn.Module) -> None:
        y = module(x)
        if shape.training:
            add_aux_loss(module, (y * dy).sum()).backward()
            x.grad = None
            module.zero_grad()
        torch.get_device_module(device).synchronize()

    with torch.set_grad_enabled(shape.training):
        steps: Any = {
            name: lambda module=module: step(module) for name, module in contenders.items()
        }
        seconds = fastest_seconds(steps, rounds if shape.training else 4 * rounds)
        saved = {name: saved_bytes(module, x) / 2**20 for name, module in contenders.items()}
    speed_ups = {name: f"{seconds[name] / seconds['ours']:.2f}x" for name in peers}
    return [
        [name, f"{1000 * seconds[name]:.2f}", speed_ups.get(name, ""), f"{saved[name]:.1f}"]
        for name in contenders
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
