"""The pretrained model, in fp32 and with experts: its own, or copies of its MLPs."""

import re
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from moe_integrations import MoE
from moe_integrations.huggingface import from_pretrained, upcycle
from moe_integrations.huggingface.experts import is_experts
from moe_integrations.huggingface.layer import IMPLEMENTATION
from moe_recipes.finetune.config import ModelConfig

_LOADING: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False}
_UPCYCLING = {"num_experts": 4, "top_k": 2}


def read_config(options: ModelConfig, context: int) -> tuple[Any, dict[str, int] | None]:
    """The model's config and, if it is dense, the arguments of `upcycle`. It reads no weights."""
    try:
        config = AutoConfig.from_pretrained(options.name, trust_remote_code=False)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, **_LOADING)
    except (OSError, ValueError) as error:
        reason = re.split(r"\n|(?<=\.) ", str(error))[0]
        raise ValueError(f"model.name is {options.name!r}, which fails: {reason}") from error
    if context > (most := getattr(config, "max_position_embeddings", context)):
        raise ValueError(f"data.context is {context}; the model takes at most {most}")
    given = {name: value for name in _UPCYCLING if (value := getattr(options, name))}
    if not any(is_experts(module) or isinstance(module, MoE) for module in model.modules()):
        upcycle(model, **_UPCYCLING | given)  # Raises for a model that it cannot take.
        return config, _UPCYCLING | given
    if given:
        raise ValueError(f"model.{next(iter(given))} is set, but the model is sparse already")
    return config, None


def load_model(name: str, upcycling: dict[str, int] | None, sharding: dict[str, Any]) -> Any:
    """Collective. Of a sparse model, a rank reads only its own experts."""
    if upcycling is None:
        return from_pretrained(name, **_LOADING, **sharding)
    return upcycle(AutoModelForCausalLM.from_pretrained(name, **_LOADING), **upcycling)


def from_config(config: dict[str, Any]) -> Any:
    """A model with random weights, from what its `config.to_dict()` gave."""
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**config), experts_implementation=IMPLEMENTATION, **_LOADING
    )
