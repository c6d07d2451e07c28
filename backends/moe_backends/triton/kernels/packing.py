"""Signs as bits, and rows as fp8. The casts are integer arithmetic, so any GPU has them."""

import triton
import triton.language as tl

from moe_backends.triton.kernels.indices import block, tile

_LARGEST_FP8 = tl.constexpr(448.0)
_EXPONENT_SHIFT = tl.constexpr((127 - 7) << 3)  # Between the two biases, in fp8's bits.


@triton.jit
def _magnitude_bits(values):
    """They sort as the magnitudes do, with NaN above infinity."""
    return values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def pack_signs(x, error, bits, squares, count, SIZE: tl.constexpr):
    """The signs of x, or of x + error together with each program's sum of squares."""
    byte, bit = block(tl.program_id(0), SIZE // 8), tl.arange(0, 8)[None, :]
    index = byte[:, None] * 8 + bit
    values = tl.load(x + index, index < count, other=0.0).to(tl.float32)
    if error is not None:
        values += tl.load(error + index, index < count, other=0.0)
        tl.store(squares + tl.program_id(0), tl.sum(values * values))
    ones = ((values >= 0) & (index < count)).to(tl.int32)
    tl.store(bits + byte, tl.sum(ones << (7 - bit), 1), byte * 8 < count)


@triton.jit
def feed_back(x, error, scale, count, SIZE: tl.constexpr):
    index, step = block(tl.program_id(0), SIZE), tl.load(scale)
    if _magnitude_bits(step) < 0x7F800000:
        total = tl.load(x + index, index < count) + tl.load(error + index, index < count)
        tl.store(error + index, total - tl.where(total >= 0, step, -step), index < count)


@triton.jit(do_not_specialize=["rows", "chunks", "chunk_bytes"])
def expand_signs(bits, scales, out, count, rows, chunks, chunk_bytes, SIZE: tl.constexpr):
    byte, bit = block(tl.program_id(0), SIZE // 8)[:, None], tl.arange(0, 8)[None, :]
    inside, chunk = byte * 8 < count, byte // chunk_bytes
    total = tl.full((SIZE // 8, 8), 0.0, tl.float32)
    for row in range(rows):
        first = tl.cast(row, tl.int64) * chunks
        packed = tl.load(bits + first * chunk_bytes + byte, inside, other=0).to(tl.int32)
        scale = 1.0 if scales is None else tl.load(scales + first + chunk, inside, other=0.0)
        total += tl.where((packed >> (7 - bit)) & 1 == 1, scale, -scale)
    tl.store(out + byte * 8 + bit, total, byte * 8 + bit < count)


@triton.jit
def _to_fp8(values):
    """The nearest e4m3 code, ties to even. Zero gets no sign: that code is NaN on MI300."""
    bits = _magnitude_bits(values)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - _EXPONENT_SHIFT
    subnormal = _magnitude_bits(tl.abs(values) + 2.0**14) & 15  # Whose last bit is worth 2⁻⁹.
    code = tl.where(tl.abs(values) < 2.0**-6, subnormal, normal) & 127
    return tl.where((values < 0) & (code > 0), code | 128, code)


@triton.jit(do_not_specialize=["rows"])
def quantize_rows(x, codes, scales, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, lane = block(tl.program_id(0), ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    largest = tl.full((ROWS, COLUMNS), 0, tl.int32)
    for first in range(0, width, COLUMNS):
        inside = (row < rows) & (first + lane < width)
        values = tl.load(x + row * width + first + lane, inside, other=0.0)
        largest = tl.maximum(largest, _magnitude_bits(values))
    scale = tl.div_rn(tl.max(largest, 1)[:, None].to(tl.float32, bitcast=True), _LARGEST_FP8)
    scale = tl.where(scale < 2.0**-126, 2.0**-126, scale)
    tl.store(scales + row, scale, row < rows)
    for first in range(0, width, COLUMNS):
        inside = (row < rows) & (first + lane < width)
        values = tl.load(x + row * width + first + lane, inside, other=0.0).to(tl.float32)
        tl.store(codes + row * width + first + lane, _to_fp8(tl.div_rn(values, scale)), inside)


@triton.jit(do_not_specialize=["rows"])
def dequantize_rows(codes, scales, out, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row_block, column_block = tile(width, COLUMNS)
    row, column = block(row_block, ROWS)[:, None], block(column_block, COLUMNS)[None, :]
    inside = (row < rows) & (column < width)
    code = tl.load(codes + row * width + column, inside, other=0).to(tl.int32)
    size = code & 127
    normal = ((size + _EXPONENT_SHIFT) << 20).to(tl.float32, bitcast=True)
    values = tl.where(size < 8, size.to(tl.float32) * 2.0**-9, normal)
    values = tl.where(size == 127, float("nan"), tl.where(code > 127, -values, values))
    scale = tl.load(scales + row, row < rows, other=0.0)
    tl.store(out + row * width + column, values * scale, inside)
