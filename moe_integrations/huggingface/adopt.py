"""Prepares the transformers models within a model for `shard_experts`."""

import functools
import warnings
from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.utils import is_accelerate_available

from moe_integrations._patching import Around, Stock, patch
from moe_integrations._toolkit.layers import (
    ShardableLayer,
    check_adapter,
    is_adapter,
    layers_in,
    quantization_of,
)
from moe_integrations._toolkit.ranks import is_dtensor
from moe_integrations._toolkit.training import ACCELERATE_ADVICE, sharded_layers
from moe_integrations.huggingface import aux_loss, methods
from moe_integrations.huggingface.experts import is_experts
from moe_integrations.huggingface.layer import IMPLEMENTATION, ExpertsLayer, layer_of


def adopt(model: nn.Module) -> None:
    """It checks everything first, changes no result by itself, and is safe to repeat."""
    pretrained = layers_in(model, PreTrainedModel)
    require_experts(pretrained)
    layers: dict[nn.Module, ExpertsLayer] = {}
    adapters: list[Any] = list(filter(is_adapter, model.modules()))
    for name, experts in _our_experts(model).items():
        layers[experts] = layer_of(experts) or _new_layer(name, experts)
        for adapter in adapters:
            if adapter.get_base_layer() is experts:
                check_adapter(adapter, layers[experts], name)

    for experts, layer in layers.items():
        experts.moe_layer = layer
        layer.adapters = [adapter for adapter in adapters if adapter.get_base_layer() is experts]
    for part in pretrained.values():
        if layers_in(part, ShardableLayer):
            patch(part, save_pretrained=Around(methods.save_pretrained))
            patch(part, _init_weights=Around(methods.init_weights))
            if hasattr(part, "generate"):
                patch(part, generate=Around(methods.generate))
            aux_loss.cover_all_ranks(part)
    for module in model.modules():
        if hasattr(type(module), "create_or_update_model_card"):  # PEFT need not be installed.
            patch(module, save_pretrained=Around(methods.save_adapters))
            if isinstance(module.get_base_model(), GenerationMixin):  # type: ignore[operator]
                # FSDP2's root is this module, which the base model's `generate` cannot gather.
                patch(module, generate=Around(methods.generate))
        if {"text_moe", "vision_moe"} <= dict(module.named_children()).keys():
            patch(module, forward=Around(methods.text_and_vision_forward))
            for layer in layers_in(module.get_submodule("vision_moe"), ExpertsLayer).values():
                layer.runs_on_all_ranks = False  # A replica with no image skips it.
    if is_accelerate_available():
        _guard_accelerate()


@functools.cache
def _guard_accelerate() -> None:
    """It raises before accelerate's DDP can copy rank 0's experts over those of the others."""
    from accelerate import Accelerator

    def prepare_model(
        _: object,
        stock: Stock,
        model: nn.Module,
        device_placement: Any = None,
        evaluation_mode: bool = False,
    ) -> nn.Module:
        if not evaluation_mode:
            _refuse_if_sharded(model)
        return stock(model, device_placement, evaluation_mode)

    def prepare_all(_: object, stock: Stock, *objects: Any) -> Any:
        for model in (one for one in objects if isinstance(one, nn.Module)):
            _refuse_if_sharded(model)
        return stock(*objects)

    patch(Accelerator, prepare_model=Around(prepare_model))
    patch(Accelerator, _prepare_fsdp2=Around(prepare_all), _prepare_deepspeed=Around(prepare_all))


def _refuse_if_sharded(model: nn.Module) -> None:
    if any(len(where.ranks) > 1 for _, where in sharded_layers(model)):
        raise ValueError(ACCELERATE_ADVICE)


class NoExpertsError(ValueError):
    """The model is dense, or its experts are not of the kind that we can run."""


def require_experts(pretrained: dict[str, PreTrainedModel]) -> None:
    """transformers takes any `experts_implementation` for a model that never looks at it."""
    inner = {m for part in pretrained.values() for m in part.modules() if m is not part}
    for part in pretrained.values():
        asks = part not in inner and part.config._experts_implementation == IMPLEMENTATION
        if asks and not any(is_experts(m) or isinstance(m, ShardableLayer) for m in part.modules()):
            raise NoExpertsError(
                f"{type(part).__name__} has no experts that use transformers' experts interface, "
                f"so experts_implementation={IMPLEMENTATION!r} cannot run or shard it. "
                "A dense model needs upcycle first"
            )


def _our_experts(model: nn.Module) -> dict[str, Any]:
    every: dict[str, Any] = {n: m for n, m in layers_in(model, nn.Module).items() if is_experts(m)}
    ours = {n: m for n, m in every.items() if m.config._experts_implementation == IMPLEMENTATION}
    if others := [name for name in every if name not in ours]:
        warnings.warn(
            f"{others[0]} stays whole on every rank. To shard it, first call "
            f"model.set_experts_implementation({IMPLEMENTATION!r}).",
            stacklevel=4,
        )
    return ours


def _new_layer(name: str, experts: Any) -> ExpertsLayer:
    if not name:  # DDP cannot be told to leave its root's own parameters alone.
        raise ValueError("model is an experts module; give the block or model that holds it")
    for key, parameter in experts.named_parameters():
        foreign = not parameter.is_floating_point() or parameter.element_size() == 1
        if foreign and not quantization_of(experts):
            raise ValueError(f"{name}.{key} is {parameter.dtype}; load the model dequantized")
        if is_dtensor(parameter):
            raise ValueError(f"{name}.{key} is a DTensor already; shard the experts first")
    return ExpertsLayer(experts)
