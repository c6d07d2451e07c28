"""Quantises a model's experts in place, and takes that back."""

import contextlib
import gc
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from moe_backends._torch import ddp_parameters, hooks_before_loading
from moe_backends.quantized import FORMATS, quantize
from moe_integrations._checks import check_choice
from moe_integrations.collectives.dtensors import is_dtensor
from moe_integrations.collectives.groups import failing_together, from_every_rank, require_same
from moe_integrations.experts.builtin import RoutedExperts
from moe_integrations.experts.quantization import (
    Quantization,
    check_stored_formats,
    hold_codes,
    hold_weights,
    quantization_of,
)
from moe_integrations.layer.adapters import is_adapter
from moe_integrations.layer.base import ExpertLayer, ShardableLayer, layers_in, unwrapped
from moe_integrations.parallel.guards import hide_experts_from_ddp
from moe_integrations.parallel.moves import live_optimizers
from moe_integrations.parallel.state import parameters_of
from moe_integrations.parallel.tensors import sharded_layers
from moe_integrations.parallel.watch import trust_experts


class Matrices(NamedTuple):
    """The two stacks of weights in a module of experts."""

    experts: nn.Module
    names: tuple[str, ...]
    transposed: bool = False  # Whether they are [E, in, out].
    layer: ShardableLayer | None = None

    def quantization(self, format: str, block: int | None = None) -> Quantization:
        if (how := quantization_of(self.experts)) is not None:  # Its first weight is done.
            return how
        specs = self.layer.specs if self.layer else {}
        shapes = tuple(tuple(specs.get(n, getattr(self.experts, n)).shape) for n in self.names)
        block = block or FORMATS[format].block
        return Quantization(format, block, self.names, shapes, self.transposed)


class Library(NamedTuple):
    """Another library, whose experts can be quantised."""

    find: Callable[[nn.Module], dict[str, Matrices]]  # It changes nothing.
    settle: Callable[[nn.Module], None]  # It is called once their weights have changed form.


LIBRARIES: list[Library] = []


def quantize_experts(model: nn.Module, format: str) -> None:
    """In place, stores the weights of the routed experts as frozen codes. Collective if sharded.

    `model` has `MoE` layers, or is from transformers. Routers, biases and shared experts stay as
    they are. If it raises for bad input, nothing has changed.

    Args:
        format: "int8", "fp8", "int4", "mxfp4" or "nf4".
    """
    with _checking(model, format):
        check_choice("format", format, FORMATS)
        found = _all_matrices_in(model)
        for path, matrices in found.items():
            _check_quantizable(path, matrices, format)
        _require_replaceable(model, found)
        _refuse_holders(found)
        weights = [getattr(m.experts, name) for m in found.values() for name in m.names]
        if len(set(weights)) < len(weights):
            raise ValueError("Several modules of experts share a weight, which would come apart")
    for matrices in found.values():
        how = matrices.quantization(format)
        for name in matrices.names:
            weight = getattr(matrices.experts, name)
            stack = quantize(weight.mT if matrices.transposed else weight, format)
            hold_codes(matrices.experts, how, name, stack)
    settle(model, found)


def dequantize_experts(model: nn.Module) -> None:
    """In place, turns quantised experts back into ordinary parameters. Collective if sharded.

    They have the values that the codes stood for. They train, unless they have a LoRA adapter.
    """
    with _checking(model, None):
        found = {path: m for path, m in matrices_in(model).items() if quantization_of(m.experts)}
        if not found:
            raise ValueError("model has no quantised experts")
        adapted = {adapter.get_base_layer() for adapter in _adapters_in(model)}
        _require_replaceable(model, found)
        _refuse_holders({path: m for path, m in found.items() if m.experts not in adapted})
    for experts, _, _, layer in found.values():
        how: Any = quantization_of(experts)
        hold_weights(experts, how, trained=experts not in adapted)
        if layer is not None and layer.specs:
            layer.specs = how.specs_of_weights(layer.specs)
    settle(model, found)


def settle(model: nn.Module, changed: dict[str, Matrices]) -> None:
    """Tells all that knows the experts' tensors that those have changed form."""
    model = unwrapped(model)
    for experts, names, _, layer in changed.values():
        if layer is not None and layer.specs:
            if (how := quantization_of(experts)) and how.scales_name(names[0]) not in layer.specs:
                layer.specs = how.specs_of_codes(layer.specs)
            layer.show_full_shapes()
    for module in (model, *(matrices.experts for matrices in changed.values())):
        if check_stored_formats not in hooks_before_loading(module):
            module.register_load_state_dict_pre_hook(check_stored_formats)
    if sharded_layers(model):
        hide_experts_from_ddp(model)
        trust_experts(model)
    for library in LIBRARIES:
        library.settle(model)


@contextlib.contextmanager
def _checking(model: nn.Module, format: str | None) -> Iterator[None]:
    """If the model is sharded, all ranks raise or none does."""
    if not (sharded := sharded_layers(model)):
        yield
        return
    placement = sharded[0][1]
    with failing_together(group := placement.group("all")):
        yield
    require_same("format", dict(zip(placement.ranks, from_every_rank(format, group), strict=True)))


def matrices_in(model: nn.Module) -> dict[str, Matrices]:
    """Of all experts that can be quantised, by the name of their module."""
    found = {path: m for library in LIBRARIES for path, m in library.find(model).items()}
    layers = {layer.bare_experts: layer for layer in layers_in(model, ShardableLayer).values()}
    for path, experts in layers_in(model, RoutedExperts).items():
        found[path] = Matrices(experts, ("w_in", "w_out"), layer=layers.get(experts))
    return found


def _all_matrices_in(model: nn.Module) -> dict[str, Matrices]:
    if any(type(m).__module__.startswith("transformers.") for m in model.modules()):
        importlib.import_module("moe_integrations.huggingface")  # It joins LIBRARIES.
    found = matrices_in(model)
    known = {matrices.experts for matrices in found.values()}
    for name, layer in layers_in(model, ExpertLayer).items():
        if layer.bare_experts not in known:
            raise ValueError(
                f"The experts of {name!r} are a {type(layer.bare_experts).__name__}; only those "
                "that are built into MoE, and those of transformers, can be quantised"
            )
    if not found:
        raise ValueError(f"model is a {type(model).__name__}, which has no experts to quantise")
    return found


def _check_quantizable(path: str, matrices: Matrices, format: str) -> None:
    experts, names, _, layer = matrices
    if (how := quantization_of(experts)) is not None:
        raise ValueError(f"{path} is in {how.format} already; call dequantize_experts first")
    for name in names:
        weight = dict(experts.named_parameters(recurse=False)).get(name)
        if weight is None or not weight.is_floating_point() or weight.element_size() == 1:
            raise ValueError(f"{path}.{name} is not a plain parameter of 16 bits or more")
        if weight.is_meta and getattr(getattr(experts, "_hf_hook", None), "offload", False):
            raise ValueError(f"{path}.{name} is offloaded; give quantize= to from_pretrained")
        if not weight.is_meta and not is_dtensor(weight):
            require_finite(f"{path}.{name}", weight)
    matrices.quantization(format).check_slices(layer.shard.slices if layer else 1)


def require_finite(name: str, weight: torch.Tensor) -> None:
    """In fp32, which the scales are computed in. It makes no copy."""
    if not torch.stack(weight.detach().aminmax()).float().isfinite().all():
        raise ValueError(f"{name} has values that are not finite, so it cannot be quantised")


def _require_replaceable(model: nn.Module, found: dict[str, Matrices]) -> None:
    adapters = _adapters_in(model)
    for path, (experts, names, *_) in found.items():
        if is_dtensor(getattr(experts, names[0])):
            raise ValueError(f"{path} is under FSDP2; change its form before fully_shard")
        if any(adapter.merged and adapter.get_base_layer() is experts for adapter in adapters):
            raise ValueError(f"A LoRA adapter is merged into {path}; unmerge or unload it first")


def _refuse_holders(found: dict[str, Matrices]) -> None:
    """Raises if something would go on to train the parameters that are about to be replaced."""
    weights = {
        id(getattr(matrices.experts, name)): f"{path}.{name}"
        for path, matrices in found.items()
        for name in matrices.names
    }

    def held() -> list[str]:
        holders: list[tuple[Any, Any]] = [(one, parameters_of(one)) for one in live_optimizers()]
        holders += [(one, ddp_parameters(one)) for one in _live_wrappers()]
        return [
            f"{type(holder).__name__} holds {weights[id(parameter)]}"
            for holder, parameters in holders
            for parameter in parameters
            if id(parameter) in weights
        ]

    if held():
        gc.collect()  # It may be garbage.
        if faults := held():
            raise ValueError(
                f"{faults[0]}, which is about to be replaced; delete it, and build it afterwards"
            )


def _live_wrappers() -> list[DistributedDataParallel]:
    found = (x for x in gc.get_objects() if issubclass(type(x), DistributedDataParallel))
    return [wrapper for wrapper in found if "reducer" in vars(wrapper)]


def _adapters_in(model: nn.Module) -> list[Any]:
    return list(filter(is_adapter, model.modules()))
