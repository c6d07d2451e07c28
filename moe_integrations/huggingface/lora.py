"""PEFT's LoRA on sharded experts.

The adapters stay whole on every rank, so they train, save and load as dense weights do. A rank
applies the part that belongs to its own experts.
"""

from typing import Any

from torch import Tensor, nn

from moe_integrations._patching import Around, Stock, patch
from moe_integrations._toolkit.layers import ShardSpec, scale_gradient
from moe_integrations._toolkit.training import GradientSync
from moe_integrations.huggingface.layer import ExpertsLayer


def adapters_in(model: nn.Module) -> list[Any]:
    """PEFT's wrappers for `target_parameters`. PEFT need not be installed."""
    return [module for module in model.modules() if "parameter_name" in vars(module)]


def check_adapter(adapter: Any, layer: ExpertsLayer, name: str) -> None:
    if adapter.num_experts != layer.num_experts:
        raise ValueError(
            f"The adapter of {name}.{adapter.parameter_name} is for {adapter.num_experts} experts; "
            f"to be sharded, it must adapt the weight matrices of all {layer.num_experts}"
        )


def follow_shard(adapter: Any) -> None:
    patch(adapter, get_delta_factors=Around(_own_factors))
    patch(adapter, get_delta_weight=Around(_own_delta))
    patch(adapter, unload_and_optionally_merge_module=Around(_unload))


def _own_factors(adapter: Any, stock: Stock, name: str) -> tuple[Tensor, Tensor, float]:
    """[E, rows, r] and [E, r, columns], cut as the weight [E, rows, columns] is."""
    *factors, scaling = stock(name)
    layer = adapter.get_base_layer().moe_layer
    if (spec := layer.specs.get(adapter.parameter_name)) is None:
        return factors[0], factors[1], scaling
    left, right = (
        ShardSpec(tuple(factor.shape), dim if spec.sliced_dim == dim else None, spec.halves).take(
            factor, layer.shard
        )
        for dim, factor in enumerate(factors, start=1)
    )
    scale = GradientSync.common_scale(layer.placement)
    return scale_gradient(left, scale), scale_gradient(right, scale), scaling


def _own_delta(adapter: Any, _: object, name: str) -> Tensor:
    left, right, scaling = adapter.get_delta_factors(name)
    return scaling * left @ right


def _unload(adapter: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
    experts = stock(*args, **kwargs)
    experts.moe_layer.adapters = []
    return experts
