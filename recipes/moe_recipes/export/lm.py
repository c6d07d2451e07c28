"""The `lm` decoder as the simplest stock model that computes the same."""

from typing import Any

from torch import Tensor

from moe_integrations import MoE
from moe_recipes.export import stock
from moe_recipes.lm.config import ModelConfig
from moe_recipes.lm.model import NORM_EPS, ROTARY_BASE, Block
from moe_recipes.lm.predictor import load_decoder
from moe_recipes.training.checkpoint import KEY
from moe_recipes.training.config import RouterConfig


def as_stock(contents: dict[str, Any], vocabulary: int, tokenizer: Any) -> Any:
    saved = contents[KEY]["config"]
    model, router = ModelConfig(**saved["model"]), RouterConfig(**saved["router"])
    _refuse_what_none_has(model, router)
    family, options = _family_for(model, router)
    options |= {
        "vocab_size": vocabulary,
        "hidden_size": model.dim,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads or model.heads,
        "head_dim": model.dim // model.heads,
        "max_position_embeddings": saved["data"]["context"],
        "rms_norm_eps": NORM_EPS,
        "rope_parameters": {"rope_type": "default", "rope_theta": float(ROTARY_BASE)},
        "tie_word_embeddings": False,
        **{f"{end}_token_id": getattr(tokenizer, f"{end}_token_id") for end in ("bos", "eos")},
    }
    decoder = load_decoder(contents, vocabulary)
    weights = {
        "model.embed_tokens.weight": decoder.embedding.weight,
        "model.norm.weight": decoder.norm.weight,
        "lm_head.weight": decoder.head.weight,
    }
    for index, block in enumerate(decoder.blocks):
        own = _block_weights(block, family, options)
        weights |= {f"model.layers.{index}.{name}": weight for name, weight in own.items()}
    return stock.build(family, "ForCausalLM", options, weights)


def _refuse_what_none_has(model: ModelConfig, router: RouterConfig) -> None:
    capacity = router.eval_capacity_factor
    causes = {
        "model.norm=layer": model.norm == "layer",
        "router.cosine_dim": router.cosine_dim,
        "router.bias_rate with softmax scores": router.bias_rate and router.scores == "softmax",
        "router.eval_capacity_factor": capacity,
        "router.capacity_factor in evaluation": capacity is None and router.capacity_factor,
    }
    for option, present in causes.items():
        if present:
            raise ValueError(f"this run has {option}, which no stock transformers model has")


def _family_for(model: ModelConfig, router: RouterConfig) -> tuple[str, dict[str, Any]]:
    dense = {"intermediate_size": model.dense_hidden_dim}
    if not model.num_experts:
        return "Llama", dense
    normalize = model.top_k > 1 if router.normalize is None else router.normalize
    routed = {"num_experts_per_tok": model.top_k, "router_aux_loss_coef": router.balance_weight}
    plain = normalize and not (model.shared_hidden_dim or model.dense_layers)
    if router.scores == "softmax" and plain:
        sizes = {"intermediate_size": model.hidden_dim, "num_local_experts": model.num_experts}
        return "Mixtral", routed | sizes
    routed |= dense | {"moe_intermediate_size": model.hidden_dim, "norm_topk_prob": normalize}
    if router.scores == "softmax":
        return "Qwen2Moe", routed | {
            "num_experts": model.num_experts,
            "shared_expert_intermediate_size": model.shared_hidden_dim or stock.UNUSED_WIDTH,
            "mlp_only_layers": list(range(model.dense_layers)),
            "qkv_bias": False,
        }
    return "Glm4Moe", routed | {
        "n_routed_experts": model.num_experts,
        "n_shared_experts": max(-(-model.shared_hidden_dim // model.hidden_dim), 1),
        "first_k_dense_replace": model.dense_layers,
        "partial_rotary_factor": 1.0,
    }


def _block_weights(block: Any, family: str, options: dict[str, Any]) -> dict[str, Tensor]:
    assert isinstance(block, Block)
    attention = block.attention
    projections = [*attention.qkv.weight.split(attention.widths), attention.out.weight]
    mlp = _mlp_weights(block.moe, family, options)
    return {
        "input_layernorm.weight": block.attention_norm.weight,
        **{f"self_attn.{n}_proj.weight": w for n, w in zip("qkvo", projections, strict=True)},
        "post_attention_layernorm.weight": block.moe_norm.weight,
        **{f"mlp.{name}": weight for name, weight in mlp.items()},
    }


def _mlp_weights(layer: Any, family: str, options: dict[str, Any]) -> dict[str, Tensor]:
    if not isinstance(layer, MoE):
        return stock.mlp_weights("", layer.up.weight, layer.down.weight)
    weights = stock.routed_weights(layer)
    if family == "Qwen2Moe":
        weights |= stock.qwen2_shared_weights(layer, options["shared_expert_intermediate_size"])
    if family == "Glm4Moe":
        width = options["n_shared_experts"] * options["moe_intermediate_size"]
        weights |= stock.mlp_weights("shared_experts.", *stock.shared_matrices(layer, width))
        bias: Any = layer.router.selection_bias
        zeros = weights["gate.weight"].new_zeros(layer.num_experts)
        weights["gate.e_score_correction_bias"] = zeros if bias is None else bias
    return weights
