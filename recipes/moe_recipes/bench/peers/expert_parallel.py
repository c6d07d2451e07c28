"""DeepSpeed's and Tutel's layers, dropless, on one rank or with the experts spread over all."""

import contextlib
import io
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_backends import ACTIVATIONS
from moe_integrations.collectives.groups import rank_in, size_of
from moe_recipes.bench.shapes import Shape


class _Experts(nn.Module):
    """One expert on rows [..., D], or several on [experts, rows, D]."""

    def __init__(self, layer: Any, which: int | slice) -> None:
        super().__init__()
        self.w_in = nn.Parameter(layer.experts.w_in.detach()[which].clone())
        self.w_out = nn.Parameter(layer.experts.w_out.detach()[which].clone())
        self.activation = layer.experts.activation

    def forward(self, rows: Tensor, *_: object) -> Tensor:
        pre = rows @ self.w_in.mT
        hidden = ACTIVATIONS[self.activation].forward(pre.flatten(0, -2))
        return hidden.unflatten(0, pre.shape[:-1]) @ self.w_out.mT


def _own_experts(shape: Shape) -> range:
    count = shape.num_experts // size_of(None)
    return range(rank_in(None) * count, (rank_in(None) + 1) * count)


def _join_a_group() -> None:
    """Both need one, even in one process."""
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    ranks = {"RANK": rank_in(None), "LOCAL_RANK": rank_in(None), "WORLD_SIZE": size_of(None)}
    os.environ.update({name: str(value) for name, value in ranks.items()})


class DeepSpeedLayer(nn.Module):
    def __init__(self, layer: Any, shape: Shape) -> None:
        super().__init__()
        _join_a_group()
        os.environ["DS_ACCELERATOR"] = "cpu"
        with contextlib.redirect_stdout(io.StringIO()):  # It logs there.
            import deepspeed
            from deepspeed.moe.layer import MoE

            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Or it compiles that.
            deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
            plain = {"drop_tokens": False, "use_rts": False, "top2_2nd_expert_sampling": False}
            sizes = shape.num_experts, size_of(None), shape.top_k
            self.moe = MoE(shape.model_dim, _Experts(layer, 0), *sizes, min_capacity=0, **plain)
            self.moe.set_deepspeed_parallelism()
        inner = self.moe.deepspeed_moe
        inner.gate.wg.weight = nn.Parameter(layer.router.weight.detach().clone())
        for slot, expert in enumerate(_own_experts(shape)):
            inner.experts.deepspeed_experts[slot] = _Experts(layer, expert)

    def forward(self, x: Tensor) -> Tensor:
        return self.moe(x)[0]


def tutel_layer(layer: Any, shape: Shape) -> nn.Module:
    from tutel.moe import moe_layer

    _join_a_group()
    own = _own_experts(shape)
    peer = moe_layer(
        gate_type={"type": "top", "k": shape.top_k, "capacity_factor": 0},
        model_dim=shape.model_dim,
        experts={
            "type": "custom",
            "num_experts_per_device": len(own),
            "module": lambda **_: _Experts(layer, slice(own.start, own.stop)),
        },
    ).to(layer.router.weight.dtype)
    with torch.no_grad():
        peer.gates[0].wg.weight.copy_(layer.router.weight)
    return peer
