"""Loads a pretrained model so that no rank reads or holds the experts of another."""

import contextlib
import functools
import inspect
import os
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers import core_model_loading as loading

from moe_integrations._patching import patch
from moe_integrations._toolkit.layers import (
    SHARD_KEY,
    Shard,
    ShardableLayer,
    ShardSpec,
    is_adapter,
    layers_in,
)
from moe_integrations._toolkit.ranks import failing_together
from moe_integrations._toolkit.training import (
    held_experts,
    model_state,
    shard_experts,
    trust_experts,
)
from moe_integrations.huggingface.adopt import require_experts
from moe_integrations.huggingface.layer import IMPLEMENTATION, ExpertsLayer

_LAYOUT_OPTIONS = list(inspect.signature(shard_experts).parameters)[1:]


def from_pretrained(
    name_or_path: str | os.PathLike[str], model_class: Any = AutoModelForCausalLM, **options: Any
) -> Any:
    """Collective. `model_class.from_pretrained` and `shard_experts` in one step.

    The folder may be that of a PEFT adapter, which then comes on its base model.
    A rank reads only its own experts from the safetensors files. Without a process group it loads
    the whole model. Give `parallelize` or `MoEStrategy` the same layout afterwards.

    Args:
        options: those of `shard_experts`, and those of `from_pretrained` in transformers.
    """
    layout = {name: options.pop(name) for name in _LAYOUT_OPTIONS if name in options}
    return _load(name_or_path, model_class, layout, options)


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
) -> Any:
    options = {"experts_implementation": IMPLEMENTATION} | options
    group = None
    if sharding := dist.is_initialized() or bool(layout):
        group = shard_experts(nn.Module(), **layout).group("all")

    def load_weights(model: PreTrainedModel, *arguments: Any) -> Any:
        """transformers has found the files and built the model, on the meta device."""
        phase.close()
        if not sharding:
            require_experts({"": model})
            return model._load_pretrained_model(model, *arguments)
        shard_experts(model, **layout)
        for name, layer in (placed_like or {}).items():
            model.get_submodule(name).follow(layer.expert_map)  # type: ignore[operator]
        phase.enter_context(failing_together(group))
        return _load_own(model, *arguments)

    with contextlib.ExitStack() as phase:
        phase.enter_context(failing_together(group))
        # There is no public hook between building the model and reading its weights.
        hook = staticmethod(load_weights)
        phase.enter_context(patch(PreTrainedModel, _load_pretrained_model=hook))
        loaded = model_class.from_pretrained(name_or_path, **options)
    model = loaded[0] if options.get("output_loading_info") else loaded
    if sharding and any(map(is_adapter, model.modules())):  # The folder was an adapter's.
        shard_experts(model, **layout)
    return loaded


def _load_own(model: Any, _: object, files: list[str] | None, config: Any) -> Any:
    """Lets transformers convert and load this rank's whole experts, then keeps their slices."""
    if not files or not all(file.endswith(".safetensors") for file in files):
        raise ValueError(
            f"The weights are in {files}; they must be safetensors files. Load the model with "
            "transformers, and call shard_experts"
        )
    held = held_experts(model)
    sharded = {n: held[id(p)] for n, p in model.named_parameters() if id(p) in held}
    for name, how in sharded.items():
        parameter = model.get_parameter(name)
        parameter.data = parameter.new_empty(
            len(how.shard.experts), *how.known_spec(name).shape[1:]
        )

    with contextlib.ExitStack() as stack:
        opened = [stack.enter_context(safe_open(file, "pt")) for file in files]
        stored = {key: file.get_slice(key) for file in opened for key in file.keys()}  # noqa: SIM118
        for (name, _), keys in _sources(model, stored, config.weight_mapping or []).items():
            if name in sharded:
                _keep(stored, keys, sharded[name].shard, sharded[name].known_spec(name).shape[0])
        expected = list(model_state(model))
        info, offloaded = model._load_pretrained_model(model, stored, files, config, expected)

    for name, how in sharded.items():
        if how.shard.slices > 1:
            parameter, whole = model.get_parameter(name), how.known_spec(name)
            mine = ShardSpec(tuple(parameter.shape), whole.sliced_dim, whole.halves)
            parameter.data = mine.take(
                parameter.data, how.shard._replace(experts=range(len(parameter)))
            )
    for layer in layers_in(model, ShardableLayer).values():
        layer.show_full_shapes()
    trust_experts(model)
    info.missing_keys -= {key for key in info.missing_keys if key.endswith(SHARD_KEY)}
    return info, offloaded


def _sources(
    model: Any, stored: dict[str, Any], transforms: list[Any]
) -> dict[tuple[str, str | None], list[str]]:
    """The stored keys, in order, by the parameter that they go to and the pattern they match."""
    renamings = [t for t in transforms if isinstance(t, loading.WeightRenaming)]
    converters = [t for t in transforms if isinstance(t, loading.WeightConverter)]
    state, prefix, sources = model.state_dict(), model.base_model_prefix, defaultdict(list)
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, state)
        sources[(key, None) if key in state and name not in state else (name, pattern)].append(key)
    return sources


def _keep(stored: dict[str, Any], keys: list[str], own: Shard, total: int) -> None:
    """Leaves the `own` experts of `keys`, in their slots: one stack of all, or a key for each."""
    if len(keys) % total == 0:  # One list may fill several parameters, one after the other.
        tensors = [stored.pop(key) for key in keys]
        for first in range(0, len(keys), total):
            stored |= {keys[first + slot]: tensors[first + e] for slot, e in enumerate(own.experts)}
    elif len(keys) == 1 and stored[keys[0]].get_shape()[0] == total:
        runs = [stored[keys[0]][experts] for experts, _ in own.runs()]
        stored[keys[0]] = runs[0] if len(runs) == 1 else torch.cat(runs)
    else:
        raise ValueError(
            f"The files hold {len(keys)} tensors like {keys[0]}, of shape "
            f"{stored[keys[0]].get_shape()}; the model has {total} experts"
        )
