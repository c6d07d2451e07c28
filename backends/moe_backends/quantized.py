"""Weights as codes of 4 or 8 bits, with a scale for each block of a row.

A weight is the value of its code, times its block's scale. `dequantize` defines that.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from moe_backends.records import FP8, sum_dtype

LEAST_BLOCK = 32


class Format(NamedTuple):
    """What a code means, and how `quantize` chooses a scale."""

    scale_of: Callable[[Tensor], Tensor]  # From the block's weight of the largest magnitude.
    byte: torch.dtype | None = None  # A code of 8 bits is a number of this type.
    levels: tuple[float, ...] = ()  # One of 4 bits is a place in this table, all exact in bf16.

    @property
    def bits(self) -> int:
        return 4 if self.levels else 8

    @property
    def block(self) -> int:
        """The usual one. With 8 bits, any power of two from `LEAST_BLOCK` on will do."""
        return LEAST_BLOCK if self.levels else 128

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.levels else torch.float32

    def words(self, columns: int) -> int:
        return -(-columns * self.bits // 32)


def _power_of_two_below(peak: Tensor) -> Tensor:
    return (peak.view(torch.int32) & 0x7F800000).view(torch.float32)


_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# Quantiles of the normal distribution, as QLoRA chose them, here in 1024ths and rounded to bf16.
_NF4 = (-1024, -712, -536, -404, -292, -189, -93, 0, 81.5, 165, 252, 346, 452, 576, 740, 1024)

FORMATS = {
    "int8": Format(lambda peak: peak.abs() / 127, torch.int8),
    "fp8": Format(lambda peak: peak.abs() / torch.finfo(FP8).max, FP8),
    # The scale has a sign, so that the peak gets the -8 and no level is wasted.
    "int4": Format(lambda peak: peak / -8, levels=tuple(range(-8, 8))),
    "mxfp4": Format(
        lambda peak: _power_of_two_below(peak) / 4, levels=(*_E2M1, *(-size for size in _E2M1))
    ),
    "nf4": Format(Tensor.abs, levels=tuple(level / 1024 for level in _NF4)),
}


@functools.cache
def levels_on(format: str, device: torch.device) -> Tensor:
    """The table in fp32, for a kernel."""
    levels = torch.tensor(FORMATS[format].levels, dtype=torch.float32, device="cpu")
    return levels.to(device)


class Quantized(NamedTuple):
    """A stack of matrices [E, rows, columns]. Codes past the last column mean nothing."""

    codes: Tensor  # int32 [E, rows, words], with a word's first code in its lowest bits
    scales: Tensor  # [E, rows, ⌈columns / block⌉], in the format's `scale_dtype`
    format: str
    block: int
    columns: int

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.columns

    def matrix(self, index: int) -> "Quantized":
        return self._replace(codes=self.codes[index], scales=self.scales[index])

    def contiguous(self) -> "Quantized":
        return Quantized(self.codes.contiguous(), self.scales.contiguous(), *self[2:])


def check_block(format: str, block: int) -> None:
    if FORMATS[format].levels and block != LEAST_BLOCK:
        raise ValueError(f"block is {block}; in {format} it must be {LEAST_BLOCK}")
    if not isinstance(block, int) or block < LEAST_BLOCK or block.bit_count() != 1:
        raise ValueError(f"block is {block}; it must be a power of two, from {LEAST_BLOCK} on")


def empty_quantized(
    shape: tuple[int, ...], format: str, block: int | None, device: torch.device
) -> Quantized:
    (*leading, columns), kind = shape, FORMATS[format]
    block = block or kind.block
    codes = torch.empty(*leading, kind.words(columns), dtype=torch.int32, device=device)
    scales = codes.new_empty(*leading, -(-columns // block), dtype=kind.scale_dtype)
    return Quantized(codes, scales, format, block, columns)


@torch.no_grad()
def quantize(w: Tensor, format: str, block: int | None = None) -> Quantized:
    """Rounds finite weights [E, rows, columns] to the nearest code, a matrix at a time."""
    result, kind = empty_quantized(w.shape, format, block, w.device), FORMATS[format]
    for matrix, codes, scales in () if w.is_meta else zip(w, *result[:2], strict=True):
        blocks = _in_blocks(matrix.float(), result.block)
        least, most = blocks.amin(-1), blocks.amax(-1)
        scales.copy_(kind.scale_of(most.where(most > -least, least)))
        nearest = _nearest(blocks / scales.where(scales != 0, 1)[..., None], kind).flatten(1)
        if kind.levels:
            nearest = nearest[:, ::2] | nearest[:, 1::2] << 4
        codes.copy_(as_words(nearest)[:, : codes.shape[1]])
    return result


def dequantize(w: Quantized, dtype: torch.dtype) -> Tensor:
    """The weights of a stack, or of one matrix, each rounded once to `dtype`."""
    kind, codes, wide = FORMATS[w.format], w.codes.contiguous().view(torch.uint8), sum_dtype(dtype)
    if kind.byte is None:
        levels = torch.tensor(kind.levels, dtype=wide, device=codes.device)
        pairs = torch.cartesian_prod(levels, levels).flip(1)
        values = F.embedding(codes.int(), pairs).flatten(-2)
    else:
        values = codes.view(kind.byte).to(wide)
    weights = _in_blocks(values[..., : w.columns], w.block) * w.scales[..., None].to(wide)
    return weights.flatten(-2)[..., : w.columns].to(dtype)


def as_words(codes: Tensor) -> Tensor:
    """The bytes of codes, uint8 [..., n] -> int32 [..., ⌈n / 4⌉]."""
    return _in_blocks(codes, 4).flatten(-2).view(torch.int32)


def _in_blocks(rows: Tensor, block: int) -> Tensor:
    if spare := -rows.shape[-1] % block:
        rows = F.pad(rows, (0, spare))
    return rows.contiguous().unflatten(-1, (rows.shape[-1] // block, block))


def _nearest(values: Tensor, kind: Format) -> Tensor:
    """The codes, as uint8."""
    if kind.byte == FP8:
        largest = torch.finfo(FP8).max
        return values.clamp_(-largest, largest).to(FP8).view(torch.uint8)
    if kind.byte == torch.int8:
        return values.round_().clamp_(-127, 127).to(torch.int8).view(torch.uint8)
    if kind.levels == FORMATS["int4"].levels:  # This is many times as fast as a search.
        return values.round_().clamp_(-8, 7).add_(8).to(torch.uint8)
    levels, codes = values.new_tensor(kind.levels).sort()
    places = torch.bucketize(values, (levels[1:] + levels[:-1]) / 2)
    return codes.to(torch.uint8).take(places)
