"""Launches the sign packing and the fp8 casts."""

import torch
from torch import Tensor

from moe_backends.triton import kernels
from moe_backends.triton.architecture import Architecture
from moe_backends.triton.launch import (
    ELEMENTS,
    ROW_TILE,
    ROWS,
    blocks,
    contiguous,
    launch,
    row_tiles,
)


def pack_signs(arch: Architecture, x: Tensor, error: Tensor | None) -> tuple[Tensor, Tensor]:
    """The bits of x, or those of x + error and partial sums of its squares."""
    count, programs = x.numel(), blocks(x.numel(), ELEMENTS)
    bits = x.new_empty(blocks(count, 8), dtype=torch.uint8)
    squares = x.new_empty(0 if error is None else programs, dtype=torch.float32)
    arguments = x.contiguous(), error, bits, squares, count
    launch(arch, kernels.packing.pack_signs, programs, *arguments, SIZE=ELEMENTS)
    return bits, squares


def feed_back(arch: Architecture, x: Tensor, error: Tensor, scale: Tensor) -> None:
    programs, arguments = blocks(x.numel(), ELEMENTS), (x.contiguous(), error, scale, x.numel())
    launch(arch, kernels.packing.feed_back, programs, *arguments, SIZE=ELEMENTS)


def expand_signs(arch: Architecture, bits: Tensor, scales: Tensor | None, out: Tensor) -> Tensor:
    launch(
        arch, kernels.packing.expand_signs, blocks(out.numel(), ELEMENTS),
        *contiguous(bits, scales), out, out.numel(), *bits.shape, SIZE=ELEMENTS,
    )  # fmt: skip
    return out


def quantize_rows(arch: Architecture, x: Tensor) -> tuple[Tensor, Tensor]:
    codes = x.new_empty(x.shape, dtype=torch.uint8)
    scales = x.new_empty(x.shape[0], dtype=torch.float32)
    arguments = x.contiguous(), codes, scales, *x.shape
    launch(arch, kernels.packing.quantize_rows, blocks(x.shape[0], ROWS), *arguments, **ROW_TILE)
    return codes, scales


def dequantize_rows(
    arch: Architecture, codes: Tensor, scales: Tensor, dtype: torch.dtype
) -> Tensor:
    x = codes.new_empty(codes.shape, dtype=dtype)
    arguments = *contiguous(codes, scales), x, *x.shape
    launch(arch, kernels.packing.dequantize_rows, row_tiles(x), *arguments, **ROW_TILE)
    return x
