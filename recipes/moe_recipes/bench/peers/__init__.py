"""Other implementations of the layer, built on our layer's weights. None is a dependency."""

import math
from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import nn

from moe_integrations import MoE
from moe_integrations.collectives.groups import size_of
from moe_recipes.bench.peers import blocks, expert_parallel, vllm
from moe_recipes.bench.shapes import Shape


def peers_for(
    shape: Shape, device: torch.device, dtype: torch.dtype, format: str | None = None
) -> dict[str, Callable[[MoE, Shape], nn.Module]]:
    """How to build those that are installed and can do this work, with experts in `format`."""
    cpu, gated = device.type == "cpu", shape.activation == "swiglu"
    aligned = math.gcd(shape.model_dim, shape.hidden_dim) * dtype.itemsize % 16 == 0
    grouped = aligned and size_of(None) == 1 and hasattr(nn.functional, "grouped_mm")
    block = grouped and find_spec("transformers")
    served = cpu and size_of(None) == 1 and vllm.takes(shape) and vllm.library()
    if format is not None:
        peer = {"int8": vllm.Int8Block, "mxfp4": vllm.Mxfp4Block}.get(format)
        return {"vllm-experts": peer} if peer and served and vllm.has_fused_experts(dtype) else {}
    peers = {
        "torch": (blocks.GroupedBlock, grouped),
        "transformers": (blocks.transformers_block, block),
        "compiled": (blocks.compiled_transformers_block, block),
        "liger": (blocks.LigerBlock, grouped and gated and not cpu and find_spec("liger_kernel")),
        "zentorch": (
            blocks.ZentorchBlock,
            grouped and gated and cpu and not shape.training and find_spec("zentorch"),
        ),
        "vllm-moe": (vllm.FusedMoeBlock, served),
        "vllm-experts": (vllm.FusedExpertsBlock, served and vllm.has_fused_experts(dtype)),
        "deepspeed": (expert_parallel.DeepSpeedLayer, cpu and find_spec("deepspeed")),
        "tutel": (
            expert_parallel.tutel_layer,
            cpu and shape.model_dim % 2 == 0 and find_spec("tutel"),
        ),
    }
    return {name: build for name, (build, usable) in peers.items() if usable}
