"""Turns a dense model into a sparse one that computes the same."""

import copy
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel
from transformers.activations import GELUActivation, SiLUActivation

from moe_integrations._toolkit.layers import MoE, layers_in
from moe_integrations._toolkit.ranks import is_dtensor
from moe_integrations.huggingface.padding import leave_padding_out

FORMAT = 1  # Of `config.upcycled`, and of the parameter names.
_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
_HEADS = ("", "ForCausalLM", "ForSequenceClassification", "ForTokenClassification")
_GATED = {SiLUActivation: "swiglu", nn.SiLU: "swiglu", GELUActivation: "geglu"}
_upcycled_configs: dict[type, type] = {}  # By the dense model's config class.


def upcycle(
    model: PreTrainedModel,
    num_experts: int,
    top_k: int = 2,
    *,
    balance_weight: float = 0.01,
    z_weight: float = 0.0,
) -> PreTrainedModel:
    """Replaces each MLP of a Llama, Mistral, Qwen2 or Qwen3 model with an `MoE`, in place.

    Every expert is a copy of the MLP and a token's weights add up to 1, so the logits stay the
    same. The model gets a type of its own, such as "upcycled_llama", under which the Auto classes
    load it again. Returns `model`.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model is a {type(model).__name__}; it must be a transformers model")
    dense = model.config
    if type(dense) not in _upcycled_configs:
        raise ValueError(
            f"model is of type {dense.model_type!r}; upcycle takes a dense model of type "
            f"{[kind.model_type for kind in _upcycled_configs]}"  # type: ignore[attr-defined]
        )
    weights = {"balance_weight": balance_weight, "z_weight": z_weight}
    options = {"num_experts": num_experts, "top_k": top_k, **weights}
    _replace_mlps(model, options)
    config = copy.deepcopy(dense)  # Another model may have been built from the same object.
    config.__class__ = _upcycled_configs[type(dense)]
    config.upcycled = {"format": FORMAT} | options
    config.architectures = dense.architectures
    for module in model.modules():
        if vars(module).get("config") is dense:
            module.config = config  # type: ignore[assignment]
    return model


def was_upcycled_in_memory(model: nn.Module) -> bool:
    """Then its `name_or_path` is still the dense model's, and no folder has its routers."""
    outermost = next(iter(layers_in(model, PreTrainedModel).values()), None)
    is_sparse = outermost is not None and isinstance(outermost.config, _UpcycledConfig)
    return is_sparse and not isinstance(outermost, _Upcycled)


def _replace_mlps(model: Any, options: dict[str, Any]) -> None:
    blocks = model.base_model.layers
    layers = [_sparse(f"layers.{i}.mlp", block.mlp, options) for i, block in enumerate(blocks)]
    for block, layer in zip(blocks, layers, strict=True):
        block.mlp = layer
    leave_padding_out(model.base_model)


@torch.no_grad()
def _sparse(name: str, mlp: Any, options: dict[str, Any]) -> MoE:
    gate, up, down = (_linear(name, mlp, part) for part in ("gate_proj", "up_proj", "down_proj"))
    if (activation := _GATED.get(type(mlp.act_fn))) is None:
        raise ValueError(f"{name} has the activation {mlp.act_fn}; it must be SiLU or exact GELU")
    layer = MoE(
        *(down.out_features, down.in_features),
        **options,
        activation=activation,
        bias=down.bias is not None,
        normalize=True,
        device="meta",
        dtype=down.weight.dtype,
    )
    layer.router.to_empty(device=down.weight.device).reset_parameters()  # type: ignore[operator]
    sources = {"w_in": [gate.weight, up.weight], "w_out": [down.weight]}
    if down.bias is not None:
        sources |= {"bias_in": [gate.bias, up.bias], "bias_out": [down.bias]}
    for key, parts in sources.items():
        copies = torch.stack([torch.cat(parts)] * layer.num_experts)
        setattr(layer.experts, key, nn.Parameter(copies, parts[0].requires_grad))
    return layer.train(mlp.training)


def _linear(name: str, mlp: nn.Module, part: str) -> Any:
    linear = getattr(mlp, part, None)
    if type(linear) is not nn.Linear or is_dtensor(linear.weight):
        raise ValueError(
            f"{name}.{part} is not a plain nn.Linear; upcycle before adding adapters, quantizing "
            "or sharding"
        )
    return linear


class _UpcycledConfig:
    """Comes before a dense config's class. Whatever is saved or loaded, it names no dense model.

    TRL and others build the class that `architectures` names, which would have random MLPs.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "architectures" and value:
            value = [f"Upcycled{kind}" if kind.startswith(_FAMILIES) else kind for kind in value]
        super().__setattr__(name, value)


class _Upcycled:
    """Comes before a dense model's class, and builds the layers that the config describes."""

    def __init__(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        options = dict(getattr(config, "upcycled", {}))
        if (version := options.pop("format", None)) != FORMAT:
            raise ValueError(
                f"The upcycled model has format {version}; this release reads {FORMAT}"
            )
        super().__init__(config, *args, **kwargs)  # type: ignore[call-arg]
        if not layers_in(self, MoE):  # Some heads build their body through AutoModel.
            _replace_mlps(self, options)


def register_model_types() -> None:
    """Under the dense type, transformers would load a saved folder with random MLPs."""

    def subclass(name: str, *mixins: type, **members: object) -> Any:
        bases = (*mixins, getattr(transformers, name))
        new = type(f"Upcycled{name}", bases, members | {"__module__": __name__})
        globals()[new.__name__] = new  # Where pickle looks for it.
        return new

    for family in _FAMILIES:
        kind = f"upcycled_{family.lower()}"
        # TRL reads `auto_map` of a model whose class transformers does not have.
        config = subclass(f"{family}Config", _UpcycledConfig, model_type=kind, auto_map={})
        _upcycled_configs[config.__bases__[-1]] = config
        transformers.AutoConfig.register(config.model_type, config)
        for head in _HEADS:
            model = subclass(family + (head or "Model"), _Upcycled, config_class=config)
            getattr(transformers, f"AutoModel{head}").register(config, model)
