"""The names of `tutel.moe`."""

from moe_integrations.tutel.dispatch import (
    extract_critical,
    fast_cumsum_sub_one,
    fast_decode,
    fast_dispatcher,
    fast_encode,
    get_reversed_sample_ids,
)
from moe_integrations.tutel.layer import MOELayer, moe_layer

top_k_routing = extract_critical

__all__ = [
    "MOELayer",
    "extract_critical",
    "fast_cumsum_sub_one",
    "fast_decode",
    "fast_dispatcher",
    "fast_encode",
    "get_reversed_sample_ids",
    "moe_layer",
    "top_k_routing",
]
