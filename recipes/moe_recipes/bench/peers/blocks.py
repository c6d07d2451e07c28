"""The peers for one process: a router, then grouped products or fused experts."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from moe_backends import ACTIVATIONS
from moe_integrations import MoE
from moe_recipes.bench.shapes import Shape


class GroupedBlock(nn.Module):
    """The usual way to write the layer on torch's grouped product."""

    def __init__(self, layer: Any, shape: Shape) -> None:
        super().__init__()
        self.router, self.shape = layer.router.weight, shape
        self.w_in, self.w_out = layer.experts.w_in, layer.experts.w_out

    def gate(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(logits, weights, ids), as transformers' routers give them."""
        logits = x.flatten(0, -2) @ self.router.T
        weights, ids = logits.softmax(1, dtype=torch.float32).topk(self.shape.top_k)
        weights = weights / weights.sum(1, keepdim=True) if self.shape.top_k > 1 else weights
        return logits, weights.to(x.dtype), ids

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x.flatten(0, -2), *self.gate(x)[1:]).view_as(x)

    def experts(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        keys, order = ids.flatten().sort()
        experts = torch.arange(self.shape.num_experts, device=x.device)
        ends = torch.searchsorted(keys, experts, right=True, out_int32=True)
        pre = F.grouped_mm(x[order // self.shape.top_k], self.w_in.mT, offs=ends)
        hidden = ACTIVATIONS[self.shape.activation].forward(pre)
        rows = F.grouped_mm(hidden, self.w_out.mT, offs=ends)
        return (rows[order.argsort()].view(*ids.shape, -1) * weights[..., None]).sum(1)


class LigerBlock(GroupedBlock):
    """The same router, before Liger-Kernel's fused experts."""

    def experts(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        from liger_kernel.ops import LigerFusedMoEFunction

        return LigerFusedMoEFunction.apply(x, self.w_in, self.w_out, ids.int(), weights)


def transformers_block(layer: MoE, shape: Shape) -> nn.Module:
    """Qwen3-MoE's block on `grouped_mm`, transformers' fastest experts. It shares our weights."""
    from transformers.models.qwen3_moe.configuration_qwen3_moe import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

    gated = shape.activation == "swiglu"
    config = Qwen3MoeConfig(
        hidden_size=shape.model_dim,
        moe_intermediate_size=shape.hidden_dim,
        num_experts=shape.num_experts,
        num_experts_per_tok=shape.top_k,
        norm_topk_prob=shape.top_k > 1,
        hidden_act="silu" if gated else shape.activation,
    )
    config._experts_implementation = "grouped_mm"
    block: Any = Qwen3MoeSparseMoeBlock(config)
    del block.experts.gate_up_proj
    block.experts.has_gate = gated
    setattr(block.experts, "gate_up_proj" if gated else "up_proj", layer.experts.w_in)
    block.experts.down_proj, block.gate.weight = layer.experts.w_out, layer.router.weight
    return block


def compiled_transformers_block(layer: MoE, shape: Shape) -> Any:
    warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`")
    torch.compiler.reset()  # Each shape gets kernels of its own, however many came before.
    return torch.compile(transformers_block(layer, shape), dynamic=False)


class ZentorchBlock(GroupedBlock):
    """The same router, before AMD's fused experts. It is for inference only."""

    def experts(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        import zentorch  # noqa: F401

        y, routing = torch.zeros_like(x), (weights.float(), ids.int())
        fused = torch.ops.zentorch.zentorch_fused_moe
        fused(y, x, self.w_in, self.w_out, None, None, *routing, False, "silu")
        return y
