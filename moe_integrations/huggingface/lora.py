"""Has PEFT leave its adapters to our experts, in place of building W + BA for them."""

import contextlib
from collections.abc import Iterator
from typing import Any

from transformers.utils import is_peft_available

from moe_integrations._patching import Around, Stock, patch
from moe_integrations._toolkit.layers import (
    check_adapter,
    merge_into_shard,
    quantization_of,
    show_shapes,
)
from moe_integrations.huggingface.experts import is_experts
from moe_integrations.huggingface.layer import ADAPTERS_IN_CALL, IMPLEMENTATION, layer_of


def patch_peft() -> None:
    if not is_peft_available():
        return
    from peft.tuners.lora import layer

    wrapper: Any = getattr(layer, "ParamWrapper", None)
    if hasattr(wrapper, "get_delta_factors"):  # An older PEFT can only add W + BA.
        patch(
            wrapper,
            _activate_lora=Around(_leave_to_experts, when=_adapts_our_matrices),
            _get_in_out_features=Around(_measure_weights, when=_adapts_codes),
            merge=Around(_refuse_to_merge, when=_adapts_codes),
            update_layer=Around(_join_layer, when=_layer_under),
            unload_and_optionally_merge_module=Around(_leave_layer, when=_layer_under),
        )


def _adapts_our_matrices(adapter: Any) -> bool:
    experts = adapter.get_base_layer()
    ours = is_experts(experts) and experts.config._experts_implementation == IMPLEMENTATION
    return ours and adapter.get_param().ndim == 3


def _adapts_codes(adapter: Any) -> bool:
    how = quantization_of(adapter.get_base_layer())
    return how is not None and adapter.parameter_name in how.names


def _measure_weights(adapter: Any, stock: Stock, *args: Any) -> Any:
    show_shapes(adapter.get_base_layer())
    return stock(*args)


def _refuse_to_merge(*_: object, **__: object) -> None:
    raise ValueError("An adapter cannot be merged into codes; call dequantize_experts first")


def _layer_under(adapter: Any) -> Any:
    return layer_of(adapter.get_base_layer())


@contextlib.contextmanager
def _leave_to_experts(adapter: Any, *_: object) -> Iterator[None]:
    state = vars(adapter.get_base_layer())
    outer = state.get(ADAPTERS_IN_CALL, ())
    state[ADAPTERS_IN_CALL] = (*outer, adapter)
    try:
        yield
    finally:
        state[ADAPTERS_IN_CALL] = outer


def _join_layer(adapter: Any, stock: Stock, *args: Any, **kwargs: Any) -> None:
    """A rank that only serves its experts does not come through PEFT's forward."""
    stock(*args, **kwargs)
    if adapter not in (layer := _layer_under(adapter)).adapters:
        check_adapter(adapter, layer, "experts")
        layer.adapters.insert(0, adapter)
        merge_into_shard(adapter, layer)


def _leave_layer(adapter: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
    experts = stock(*args, **kwargs)
    experts.moe_layer.adapters = []
    return experts
