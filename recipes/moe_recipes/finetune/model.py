"""The pretrained model, with experts: its own, or copies of its MLPs."""

import copy
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

from moe_backends.quantized import FORMATS
from moe_integrations import MoE, dequantize_experts, full_state_dict, quantize_experts
from moe_integrations._checks import check_choice
from moe_integrations._patching import patch
from moe_integrations.collectives.groups import failing_together
from moe_integrations.experts.quantization import quantization_of
from moe_integrations.huggingface import from_pretrained, upcycle
from moe_integrations.huggingface.experts import is_experts
from moe_integrations.huggingface.layer import IMPLEMENTATION
from moe_integrations.huggingface.quantized import METHOD, CodesConfig, CodesLoader, stored_method
from moe_recipes.errors import first_sentence
from moe_recipes.finetune.config import ModelConfig
from moe_recipes.finetune.lora import with_adapters

_LOADING: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False}
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_DTYPES |= {"float32": torch.float32, "bfloat16": torch.bfloat16}
_UPCYCLING = {"num_experts": 4, "top_k": 2}


def read_config(options: ModelConfig, context: int) -> tuple[Any, dict[str, int] | None]:
    """The model's config and, if it is dense, the arguments of `upcycle`. It reads no weights."""
    check_choice("model.quantize", options.quantize, [None, *FORMATS])
    try:
        config = AutoConfig.from_pretrained(options.name, trust_remote_code=False)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(copy.deepcopy(config), **_LOADING)
    except (OSError, ValueError) as error:
        reason = first_sentence(error)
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


def dtypes_of(options: ModelConfig, config: Any) -> tuple[torch.dtype, torch.dtype]:
    """That in which the weights are held, and that in which they are saved."""
    if options.dtype is not None:
        if options.dtype not in _DTYPES:
            raise ValueError(f"model.dtype is {options.dtype!r}; it must be one of {list(_DTYPES)}")
        return _DTYPES[options.dtype], _DTYPES[options.dtype]
    stored = config.dtype or torch.float32
    # Small steps would be lost on bf16 weights, but LoRA's take none.
    return stored if options.lora.rank and stored == torch.bfloat16 else torch.float32, stored


def source_of(name: str) -> str:
    """The name under which a model is found from any working directory."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def load_model(
    options: ModelConfig, config: Any, upcycling: dict[str, int] | None, sharding: dict[str, Any]
) -> Any:
    """Collective. Of a sparse model, a rank reads only its own experts."""
    name = source_of(options.name)
    loading: dict[str, Any] = _LOADING | {"dtype": dtypes_of(options, config)[0]}
    if upcycling is None:
        model = from_pretrained(name, quantize=options.quantize, **loading, **sharding)
        if not (options.quantize or options.lora.rank) and holds_codes(model):
            dequantize_experts(model)  # It was stored so, and all of it is to train.
    else:
        model = upcycle(AutoModelForCausalLM.from_pretrained(name, **loading), **upcycling)
        if options.quantize:
            quantize_experts(model, options.quantize)
    return with_adapters(model, options.lora, upcycling is not None) if options.lora.rank else model


def holds_codes(model: Any) -> bool:
    return any(map(quantization_of, model.modules()))


def save_as(model: Any, folder: Path, dtype: torch.dtype) -> None:
    """Collective. Rounds the weights that are in the model's dtype, and leaves the model be."""
    state, own = full_state_dict(model), model.dtype
    first: dict[int, Any] = {}  # transformers knows tied weights by their shared memory.
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in state:
            weight = state[name].to(dtype) if parameter.dtype == own else state[name]
            state[name] = first.setdefault(id(parameter), weight)
    with failing_together(None), patch(type(model), dtype=dtype):  # It goes into config.json.
        if dist.get_rank() == 0:
            model.save_pretrained(folder, state_dict=state)


def from_folder(folder: Path, quantize: str | None = None) -> Any:
    """In the dtype in which it is stored."""
    try:
        if quantize or _has_quantized_experts(folder):
            return from_pretrained(folder, quantize=quantize, trust_remote_code=False)
        model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        reason = first_sentence(error)
        raise ValueError(f"cannot load a model from {str(folder)!r}: {reason}") from error
    if any(map(is_experts, model.modules())):
        model.set_experts_implementation(IMPLEMENTATION)
    return model


def _has_quantized_experts(folder: Path) -> bool:
    if not (folder / "config.json").is_file():
        return False
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if not hasattr(config, "quantization_config"):
        return False
    with torch.device("meta"):
        return any(map(is_experts, AutoModelForCausalLM.from_config(config, **_LOADING).modules()))


def from_config(config: dict[str, Any]) -> Any:
    """A model with random weights, from what its `config.to_dict()` gave."""
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**config), experts_implementation=IMPLEMENTATION, **_LOADING
    )
    if stored_method(model.config) == METHOD:
        CodesLoader(CodesConfig(**config["quantization_config"])).preprocess_model(model)
    return model
