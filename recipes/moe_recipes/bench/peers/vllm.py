"""vLLM's two CPU operators, for inference. Each packs the weights once, when it is built.

Only vLLM's compiled library is loaded, so the package's many dependencies are not needed.
"""

import ctypes
import functools
import platform
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moe_backends.quantized import quantize
from moe_recipes.bench import processor
from moe_recipes.bench.peers.blocks import GroupedBlock
from moe_recipes.bench.shapes import Shape


class FusedMoeBlock(GroupedBlock):
    """The same router, before `cpu_fused_moe`, which vLLM runs for weights in floating point."""

    def __init__(self, layer: Any, shape: Shape) -> None:
        super().__init__(layer, shape)
        self.isa = _isa(self.w_in.dtype)
        self.packed = torch.empty_like(self.w_in), torch.empty_like(self.w_out)
        for weight, packed in zip((self.w_in, self.w_out), self.packed, strict=True):
            _operators().prepack_moe_weight(weight.detach(), packed, self.isa)

    def experts(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        y, routing = torch.empty_like(x), (weights.float(), ids.int())
        fused = torch.ops._C.cpu_fused_moe
        fused(y, x, *self.packed, None, None, *routing, False, "silu", self.isa)
        return y


class FusedExpertsBlock(GroupedBlock):
    """The same router, before `fused_experts_cpu`, with no quantisation."""

    method = 0  # As vLLM numbers its formats.

    def __init__(self, layer: Any, shape: Shape) -> None:
        super().__init__(layer, shape)
        stored, self.scales = zip(
            *(self.store(w.detach()) for w in (self.w_in, self.w_out)), strict=True
        )
        self.packed = tuple(map(_operators().convert_weight_packed, stored))

    def store(self, w: Tensor) -> tuple[Tensor, Tensor | None]:
        """The weights in the operator's format, and their scales."""
        return w, None

    def experts(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        y, routing = torch.empty_like(x), (weights.float(), ids.int())
        stored, is_packed = (self.method, *self.scales, *[None] * 8), True
        torch.ops._C.fused_experts_cpu(y, x, *self.packed, *routing, *stored, is_packed)
        return y


class Int8Block(FusedExpertsBlock):
    """It has one scale for each row of weights, and rounds the tokens to int8 too."""

    method = 1

    def store(self, w: Tensor) -> tuple[Tensor, Tensor | None]:
        stack = quantize(w, "int8", block=2 ** w.shape[2].bit_length())
        return stack.codes.view(torch.int8), stack.scales[..., 0]


class Mxfp4Block(FusedExpertsBlock):
    method = 4

    def store(self, w: Tensor) -> tuple[Tensor, Tensor | None]:
        stack = quantize(w, "mxfp4")
        exponents = (stack.scales.view(torch.int16) >> 7).to(torch.uint8)
        return stack.codes.view(torch.uint8), _operators().convert_scale_packed(exponents)


def takes(shape: Shape) -> bool:
    aligned = shape.model_dim % 32 == shape.hidden_dim % 32 == 0
    return aligned and shape.activation == "swiglu" and not shape.training


def has_fused_experts(dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 and processor.has("avx512_bf16")


def _isa(dtype: torch.dtype) -> str:
    if dtype == torch.bfloat16 and processor.has("amx_bf16") and _tiles_granted():
        return "amx"
    return "neon" if dtype == torch.bfloat16 and processor.has("bf16") else "vec"


def _tiles_granted() -> bool:
    """vLLM's operator does not ask Linux for AMX's tiles, and without them the process dies."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0


def library() -> Path | None:
    """The build for this processor, if the vLLM that is installed is one for CPUs."""
    if not (spec := find_spec("vllm")) or not spec.origin:
        return None
    folder, name = Path(spec.origin).parent, "_C"
    if platform.machine() == "x86_64":
        if not any(folder.glob("_C_AVX2.*")):  # A build for GPUs has a `_C` too.
            return None
        if not processor.has("avx512_bf16"):
            name = "_C_AVX512" if processor.has("avx512f") else "_C_AVX2"
    return next(folder.glob(f"{name}.*so"), None)


@functools.cache
def _operators() -> Any:
    torch.ops.load_library(str(library()))
    return torch.ops._C
