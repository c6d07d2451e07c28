"""Other implementations of the layer, built on our layer's weights."""

from importlib.util import find_spec
from typing import Any

from torch import nn

from moe_integrations import MoE
from moe_recipes.bench.shapes import Shape


def transformers_block(layer: MoE, shape: Shape) -> nn.Module:
    """Qwen3-MoE's block on `grouped_mm`, transformers' fastest experts. It shares our weights."""
    if find_spec("transformers") is None:
        raise ValueError("the benchmark needs transformers; run pip install 'transformers>=5'")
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
