"""An upcycled model as the sparse sibling of its dense family."""

from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError

from moe_integrations import MoE, dequantize_experts
from moe_integrations.huggingface import from_pretrained
from moe_recipes.errors import first_sentence
from moe_recipes.export import stock
from moe_recipes.finetune.model import holds_codes

_SIBLINGS = {"llama": "Mixtral", "mistral": "Mixtral", "qwen2": "Qwen2Moe", "qwen3": "Qwen3Moe"}
_NOT_COPIED: tuple[str, ...] = (
    "model_type",
    "architectures",
    "auto_map",
    "upcycled",
    "_name_or_path",
)
_NOT_COPIED += ("quantization_config",)


def as_stock(folder: Path) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except ValueError as error:
        raise ValueError(f"cannot read {str(folder)!r}: {first_sentence(error)}") from error
    if not hasattr(config, "upcycled"):
        raise ValueError(f"{str(folder)!r} is a stock {config.model_type} model already")
    family = _SIBLINGS[config.model_type.removeprefix("upcycled_")]
    _refuse_what_it_lacks(config, family)
    try:
        model = from_pretrained(str(folder), dtype="auto")
    except SafetensorError as error:
        raise ValueError(f"the weights in {str(folder)!r} are damaged: {error}") from error
    if holds_codes(model):
        dequantize_experts(model)
    weights = model.state_dict()
    for name, layer in model.named_modules():
        if isinstance(layer, MoE):
            own = stock.routed_weights(layer)
            if family == "Qwen2Moe":
                own |= stock.qwen2_shared_weights(layer, stock.UNUSED_WIDTH)
            weights = {key: t for key, t in weights.items() if not key.startswith(f"{name}.")}
            weights |= {f"{name}.{key}": weight for key, weight in own.items()}
    _, found, task = type(model).__name__.partition("For")
    exported = stock.build(family, found + task or "Model", _options(config, family), weights)
    if model.can_generate():
        exported.generation_config = model.generation_config
    return exported


def _refuse_what_it_lacks(config: Any, family: str) -> None:
    kinds = set(getattr(config, "layer_types", None) or ())
    causes = {
        "mlp_bias": getattr(config, "mlp_bias", False),
        "attention_bias": family == "Mixtral" and getattr(config, "attention_bias", False),
        "layer_types of several kinds": family == "Qwen3Moe" and len(kinds) > 1,
    }
    for option, present in causes.items():
        if present:
            raise ValueError(f"this model has {option}, which {family} lacks")


def _options(config: Any, family: str) -> dict[str, Any]:
    options = {name: value for name, value in config.to_dict().items() if name not in _NOT_COPIED}
    upcycled = config.upcycled
    options["num_experts_per_tok"] = upcycled["top_k"]
    options["router_aux_loss_coef"] = upcycled["balance_weight"]
    if config.model_type == "upcycled_llama":
        options["sliding_window"] = None  # Llama ignores that key, but Mixtral would obey it.
    if family == "Mixtral":
        return options | {"num_local_experts": upcycled["num_experts"]}
    if family == "Qwen2Moe":
        options["shared_expert_intermediate_size"] = stock.UNUSED_WIDTH
    elif "sliding_attention" not in options.pop("layer_types"):  # Its window is for all or none.
        options["use_sliding_window"] = False
    return options | {
        "num_experts": upcycled["num_experts"],
        "moe_intermediate_size": config.intermediate_size,
        "norm_topk_prob": True,
    }
