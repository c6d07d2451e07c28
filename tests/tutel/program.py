"""A program that was written for Tutel."""

PROGRAM = """
import os, sys, torch, tutel.impls.fast_dispatch
from tutel import moe, net, system
from tutel.experts.ffn import FusedExpertsNetwork
from tutel.gates.cosine_top import CosineTopKGate
from tutel.gates.top import LinearTopKGate
from tutel.impls.moe_layer import MOELayer

session = system.init_data_model_parallel(backend="gloo")
layer = moe.moe_layer("Top1Gate", 4, {"type": "ffn", "hidden_size_per_expert": 2})
assert isinstance(layer, MOELayer) and isinstance(layer.experts, FusedExpertsNetwork)
layer(torch.ones(3, 4)).sum().backward()
session.dist_print("experts:", layer.num_global_experts, *sys.argv[1:])
net.barrier()
assert torch.distributed.is_initialized() == ("RANK" in os.environ)
"""
