"""Loads a pretrained model so that no rank reads or holds the experts of another."""

import contextlib
import functools
import inspect
import os
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel, modeling_utils

from moe_backends.quantized import FORMATS
from moe_integrations._checks import check_choice
from moe_integrations._patching import Around, patch
from moe_integrations._toolkit.layers import (
    SHARD_KEY,
    ShardableLayer,
    is_adapter,
    keep_on_host,
    layers_in,
)
from moe_integrations._toolkit.ranks import failing_together, from_every_rank, require_same
from moe_integrations._toolkit.training import (
    held_experts,
    model_state,
    shard_experts,
    trust_experts,
)
from moe_integrations.huggingface.adopt import require_experts
from moe_integrations.huggingface.files import keep_own, opened, sources_of
from moe_integrations.huggingface.layer import IMPLEMENTATION, ExpertsLayer
from moe_integrations.huggingface.quantized import find_matrices
from moe_integrations.huggingface.quantized_files import CodeReader

_LAYOUT_OPTIONS = list(inspect.signature(shard_experts).parameters)[1:]


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    model_class: Any = AutoModelForCausalLM,
    *,
    quantize: str | None = None,
    experts_device: str | torch.device | None = None,
    **options: Any,
) -> Any:
    """Collective. `model_class.from_pretrained` and `shard_experts` in one step.

    The folder may be that of a PEFT adapter, which then comes on its base model.
    A rank reads only its own experts from the safetensors files. Without a process group it loads
    the whole model. Give `parallelize` or `MoEStrategy` the same layout afterwards.

    Args:
        quantize: a format of `quantize_experts`. The experts are quantised as they are read.
            Those that are stored in MXFP4 or in block FP8 keep their codes without it.
        experts_device: "cpu" keeps the experts there, wherever `device_map` or `to` puts the rest.
        options: those of `shard_experts`, and those of `from_pretrained` in transformers.
    """
    layout = {name: options.pop(name) for name in _LAYOUT_OPTIONS if name in options}
    check_choice("quantize", quantize, [None, *FORMATS])
    check_choice("experts_device", experts_device and str(experts_device), [None, "cpu"])
    if quantize or experts_device:
        what = "experts_implementation, with quantize or experts_device,"
        check_choice(what, options.get("experts_implementation", IMPLEMENTATION), [IMPLEMENTATION])
    device = _one_device(options.pop("device_map", None)) if experts_device else None
    loaded = _load(name_or_path, model_class, layout, options, quantize=quantize)
    if device is not None:
        model = loaded[0] if options.get("output_loading_info") else loaded
        if not (found := find_matrices(model)):
            raise ValueError(f"{type(model).__name__} has no experts that can be kept on the CPU")
        for matrices in found.values():
            keep_on_host(matrices.experts)
        model.to(device)
    return loaded


def _one_device(device_map: Any) -> torch.device:
    """With several, accelerate would bring the experts to a GPU for each call."""
    given = device_map[""] if isinstance(device_map, dict) and [*device_map] == [""] else device_map
    try:
        return torch.device("cpu" if given is None else given)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"device_map is {device_map!r}; with experts_device it must be one device"
        ) from error


def load_twin(folder: os.PathLike[str], model: PreTrainedModel, layout: dict[str, Any]) -> Any:
    """Collective. The model in `folder`, on the CPU, with the experts that `model` has here."""
    kind = next(base for base in type(model).__mro__ if not hasattr(base, "unshard"))  # FSDP2's.
    dtype = functools.reduce(torch.promote_types, (p.dtype for p in model.parameters()))
    options = {"dtype": dtype, "output_loading_info": True, "config": model.config}
    twin, info = _load(folder, kind, layout, options, layers_in(model, ExpertsLayer))
    if missing := info["missing_keys"]:
        raise ValueError(f"{str(folder)!r} has no {min(missing)}; it is of another model")
    return twin


def _load(
    name_or_path: str | os.PathLike[str],
    model_class: Any,
    layout: dict[str, Any],
    options: dict[str, Any],
    placed_like: dict[str, ExpertsLayer] | None = None,
    quantize: str | None = None,
) -> Any:
    options = {"experts_implementation": IMPLEMENTATION} | options
    group, reader = None, CodeReader(quantize)
    if sharding := dist.is_initialized() or bool(layout):
        group = shard_experts(nn.Module(), **layout).group("all")
        require_same("quantize", dict(enumerate(from_every_rank(quantize, group))))

    def load_weights(model: PreTrainedModel, state: Any, files: Any, config: Any) -> Any:
        """transformers has found the files and built the model, on the meta device."""
        phase.close()
        if not sharding:
            require_experts({"": model})
            if reader.format:
                return reader.load(model._load_pretrained_model, model, files, config)
            return model._load_pretrained_model(model, state, files, config)
        shard_experts(model, **layout)
        for name, layer in (placed_like or {}).items():
            model.get_submodule(name).follow(layer.expert_map)  # type: ignore[operator]
        phase.enter_context(failing_together(group))
        if reader.format:
            return reader.load(_load_own, model, files, config)
        with opened(files, safe_open) as stored:
            return _load_own(model, stored, files, config)

    sized = Around(reader.sized_as_codes)
    planning = patch(modeling_utils, _get_device_map=sized, caching_allocator_warmup=sized)
    with planning, contextlib.ExitStack() as phase:
        phase.enter_context(failing_together(group))
        # There is no public hook between building the model and reading its weights.
        hook = staticmethod(load_weights)
        phase.enter_context(patch(PreTrainedModel, _load_pretrained_model=hook))
        if options["experts_implementation"] == IMPLEMENTATION:
            phase.enter_context(patch(modeling_utils, get_hf_quantizer=Around(reader.take_over)))
        loaded = model_class.from_pretrained(name_or_path, **options)
    model = loaded[0] if options.get("output_loading_info") else loaded
    if sharding and any(map(is_adapter, model.modules())):  # The folder was an adapter's.
        shard_experts(model, **layout)
    return loaded


def _load_own(model: Any, stored: dict[str, Any], files: list[str] | None, config: Any) -> Any:
    """Lets transformers convert and load this rank's whole experts, then keeps their slices."""
    held = held_experts(model)
    sharded = {n: held[id(p)] for n, p in model.named_parameters() if id(p) in held}
    for name, how in sharded.items():
        parameter = model.get_parameter(name)
        parameter.data = parameter.new_empty(
            len(how.shard.experts), *how.known_spec(name).shape[1:]
        )

    for (name, _), keys in sources_of(model, stored, config.weight_mapping or []).items():
        if name in sharded:
            keep_own(stored, keys, sharded[name].shard, sharded[name].known_spec(name).shape[0])
    info, offloaded = model._load_pretrained_model(
        model, stored, files, config, list(model_state(model))
    )

    for name, how in sharded.items():
        if how.shard.slices > 1:
            parameter = model.get_parameter(name)
            parameter.data = how.known_spec(name).slice_of_slots(parameter.data, how.shard)
    for layer in layers_in(model, ShardableLayer).values():
        layer.show_full_shapes()
    trust_experts(model)
    info.missing_keys -= {key for key in info.missing_keys if key.endswith(SHARD_KEY)}
    return info, offloaded
