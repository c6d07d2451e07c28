"""The layer beside its peers: the same weights and input, interleaved in one process.

It needs nothing but torch, so that it runs on a borrowed GPU as it is.
"""

import copy
import functools
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_integrations import (
    MoE,
    aux_loss_in_backward,
    dequantize_experts,
    quantize_experts,
    routing_stats,
    shard_experts,
)
from moe_integrations.collectives.groups import size_of
from moe_recipes.bench import machine
from moe_recipes.bench.measure import check_outputs, fastest_seconds, peak_bytes, saved_bytes
from moe_recipes.bench.peers import peers_for
from moe_recipes.bench.results import Case, Result, Timing


def measure(
    case: Case, device: torch.device, backend: str, rounds: int, peers: Collection[str] | None
) -> Result:
    """Collective, if there is a process group. `peers` None takes all that are installed."""
    torch.set_num_threads(case.threads)
    torch.manual_seed(0)
    shape, placed = case.shape, dict[str, Any](device=device, dtype=getattr(torch, case.dtype))
    ours = MoE(*shape[1:5], activation=shape.activation, backend=backend, **placed)
    torch.manual_seed(dist.get_rank() if case.ranks > 1 else 0)
    x, dy = (torch.randn(1, shape.tokens, shape.model_dim, **placed) for _ in range(2))
    if case.skewed:
        _send_half_to_one_expert(ours, x)
    plain = _quantize(ours, case.quantize) if case.quantize else ours
    builders = peers_for(shape, device, x.dtype, case.quantize).items()
    others = {
        name: build(plain, shape) for name, build in builders if peers is None or name in peers
    }
    others |= {"dequantised": plain} if case.quantize else {}
    if case.ranks > 1:
        shard_experts(nn.ModuleList(dict.fromkeys([ours, plain])), case.ranks)
    for name in sorted(others.keys() - {"compiled"}):  # That one would be compiled once more.
        check_agreement(name, ours, others[name], torch.randn(1, 256, shape.model_dim, **placed))

    contenders, timings = {"ours": ours} | others, {}
    x.requires_grad_(shape.training)
    steps = {name: functools.partial(_step, module, x, dy) for name, module in contenders.items()}
    with torch.set_grad_enabled(shape.training), aux_loss_in_backward(nn.ModuleList([ours, plain])):
        seconds = fastest_seconds(steps, rounds * _repeats(shape.operations))
        for name, module in contenders.items():
            memory = saved_bytes(module, x), peak_bytes(steps[name], device)
            timings[name] = Timing(1e3 * seconds[name], *(size / 2**20 for size in memory))
    return Result(case, timings, **_limits(ours, case, device))


def _quantize(layer: MoE, format: str) -> MoE:
    """In place. Returns a layer with the same weights as ordinary parameters, as frozen."""
    quantize_experts(layer, format)
    dequantize_experts(plain := copy.deepcopy(layer))
    plain.experts.requires_grad_(False)
    return plain


def _repeats(operations: int) -> int:
    """The shorter a step, the more tries it takes to find one that nothing disturbed."""
    return 1 if operations > 2e9 else 4 if operations > 1e6 else 40


def _step(module: nn.Module, x: Tensor, dy: Tensor) -> None:
    y = module(x)
    if x.requires_grad:
        y.backward(dy)
        x.grad = None
        module.zero_grad()
    torch.get_device_module(x.device).synchronize()
    if size_of(None) > 1:
        dist.barrier()


@torch.no_grad()
def _send_half_to_one_expert(layer: Any, x: Tensor) -> None:
    x[0, :, 0] = -4
    x[0, ::2, 0] = 4
    layer.router.weight[:, 0] = 0
    layer.router.weight[0, 0] = 1


def _limits(layer: MoE, case: Case, device: torch.device) -> dict[str, float]:
    if device.type != "cpu" or case.ranks > 1 or case.quantize:
        return {}
    dtype, busy = getattr(torch, case.dtype), routing_stats(layer)[""]["counts"].count_nonzero()
    if not (limits := machine.limits(case.shape, int(busy), dtype, case.threads)):
        return {}
    return {
        "least_ms": 1e3 * limits.seconds,
        "peak_gflops": limits.operations / 1e9,
        "memory_gb_per_second": limits.bytes / 1e9,
    }


@torch.no_grad()
def check_agreement(name: str, ours: MoE, peer: nn.Module, x: Tensor) -> None:
    """Raises unless the outputs agree."""
    check_outputs(name, ours(x), peer(x), x.dtype)
