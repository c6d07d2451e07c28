"""Reads PEFT's LoRA adapters on experts. PEFT need not be installed.

PEFT puts one wrapper round the experts for each weight in `target_parameters`. The adapters stay
whole on every rank, so they train, save and load as dense weights do. In each call, a rank takes
the part that belongs to the experts that it then holds.
"""

import functools
import zlib
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from moe_integrations._patching import patch
from moe_integrations.collectives.dtensors import is_dtensor
from moe_integrations.collectives.slices import Slices
from moe_integrations.exchange.exchange import scale_gradient
from moe_integrations.experts.lora import LowRank


def is_adapter(module: nn.Module) -> bool:
    return "parameter_name" in module.__dict__  # torch 2.8 cannot compile `vars`.


def adapters_round(module: Any) -> list[Any]:
    """The wrappers that `module` consists of, from the outside in."""
    return [module, *adapters_round(module.base_layer)] if is_adapter(module) else []


def factors_of(adapters: Sequence[Any]) -> list[nn.Parameter]:
    return [p for a in adapters for factor in (a.lora_A, a.lora_B) for p in factor.parameters()]


def hash_of_active(adapters: Sequence[Any]) -> int:
    active = [adapter.active_adapters for adapter in adapters if not adapter.disable_adapters]
    return zlib.crc32(repr(active).encode()) if active else 0


def active_updates(
    adapters: Sequence[Any], layer: Any = None, slices: Slices | None = None
) -> dict[str, LowRank]:
    """What PEFT's forward would add to each weight, by its name, as `layer` computes with it."""
    updates = {}
    for adapter in adapters:
        if adapter.disable_adapters and adapter.merged:
            adapter.unmerge()
        names = [name for name in adapter.active_adapters if name in adapter.lora_A]
        if names and not (adapter.disable_adapters or adapter.merged):
            updates[adapter.parameter_name] = LowRank.sum_of([_update(adapter, n) for n in names])
    if layer is None or layer.placement is None or not updates:
        return updates
    shard = layer.shard._replace(piece=0, slices=1) if slices and slices.whole else layer.shard
    scale, specs = layer.placement.common_scale(), layer.weight_specs
    own = {name: update.of_shard(shard, specs[name]) for name, update in updates.items()}
    return {name: LowRank(*(scale_gradient(f, scale) for f in own[name])) for name in own}


def _update(adapter: Any, name: str) -> LowRank:
    if adapter.get_param().is_floating_point():
        left, right, scaling = adapter.get_delta_factors(name)
    else:  # PEFT would cast the factors to the dtype of the codes.
        with patch(adapter, get_param=lambda: adapter.lora_A[name].weight):
            left, right, scaling = adapter.get_delta_factors(name)
    return LowRank(left, scaling * right)


def check_adapter(adapter: Any, layer: Any, name: str) -> None:
    if adapter.num_experts != layer.num_experts:
        raise ValueError(
            f"The adapter of {name}.{adapter.parameter_name} is for {adapter.num_experts} experts; "
            f"to be sharded, it must adapt the weight matrices of all {layer.num_experts}"
        )


def merge_into_shard(adapter: Any, layer: Any) -> None:
    """From now on PEFT merges and unmerges the part of `adapter` that `layer` holds."""
    patch(adapter, get_delta_weight=functools.partial(_own_delta, adapter, layer))


def _own_delta(adapter: Any, layer: Any, name: str) -> Tensor:
    if is_dtensor(adapter.get_param()):
        raise ValueError("FSDP2 holds the experts; save the adapter, and merge it on a new model")
    update = _update(adapter, name)
    if (spec := layer.specs.get(adapter.parameter_name)) is not None:
        update = update.of_shard(layer.shard, spec)
    return update.b @ update.a
