"""A small layer of Tutel's."""

from moe_integrations.tutel.moe import moe_layer

FFN = {"type": "ffn", "count_per_node": 4, "hidden_size_per_expert": 6}
GATE = {"type": "top", "k": 2, "capacity_factor": 0}


def build(gate=GATE, experts=FFN, **options):
    return moe_layer(gate, 4, experts, **{"seeds": (1, 1, 1)} | options)
