"""Tutel's interface on our parts. `from tutel import moe` becomes an import from here."""

from moe_integrations.tutel import moe, net, system
from moe_integrations.tutel.alias import install
from moe_integrations.tutel.moe import (
    MOELayer,
    extract_critical,
    fast_cumsum_sub_one,
    fast_decode,
    fast_dispatcher,
    fast_encode,
    moe_layer,
    top_k_routing,
)

__all__ = [
    "MOELayer",
    "extract_critical",
    "fast_cumsum_sub_one",
    "fast_decode",
    "fast_dispatcher",
    "fast_encode",
    "install",
    "moe",
    "moe_layer",
    "net",
    "system",
    "top_k_routing",
]
