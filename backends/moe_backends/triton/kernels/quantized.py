"""Grouped products with quantised weights, which become numbers in registers, a tile at a time."""

import triton
import triton.language as tl

from moe_backends.triton.kernels.indices import block, tile_of_group


@triton.jit
def _values(code, levels, FP8: tl.constexpr):
    """Of int32 codes, in fp32. The cast of fp8 is integer arithmetic, so any GPU has it."""
    if levels is not None:
        value = tl.load(levels + (code & 15))
    elif FP8:  # Moved to the bits of an fp16 value, a code is worth 1/256 as much.
        bits = ((code & 0x80) << 8) | ((code & 0x7F) << 7)
        value = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:
        value = ((code << 24) >> 24).to(tl.float32)
    return value


@triton.jit
def _weights(
    codes, scales, levels, line, first, lines, columns, words, blocks,
    WIDTH: tl.constexpr, PER_WORD: tl.constexpr, BLOCK: tl.constexpr, FP8: tl.constexpr,
):  # fmt: skip
    """[line, WIDTH] of one matrix, from column `first` on, and zeros past its edges."""
    word = first // PER_WORD + tl.arange(0, WIDTH // PER_WORD)[None, :]
    inside = (line[:, None] < lines) & (word < words)
    packed = tl.load(codes + line[:, None] * words + word, inside, other=0)
    scale = tl.load(
        scales + line[:, None] * blocks + word // (BLOCK // PER_WORD), inside, other=0.0
    )
    shifts = tl.arange(0, PER_WORD) << (2 if PER_WORD == 8 else 3)
    value = _values(packed[:, :, None] >> shifts[None, None, :], levels, FP8)
    weight = tl.reshape(value * scale.to(tl.float32)[:, :, None], (line.shape[0], WIDTH))
    return tl.where(first + tl.arange(0, WIDTH)[None, :] < columns, weight, 0.0)


@triton.jit(do_not_specialize=["groups", "rows"])
def quantized_product(
    a, token_of_row, codes, scales, levels, bias,
    out,
    offsets, groups, rows, width, depth, words, blocks,
    PER_WORD: tl.constexpr, BLOCK: tl.constexpr, FP8: tl.constexpr, TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, BAND: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """out [rows, width] = a wᵀ + bias, or a w if `TRANSPOSED`, and zeros in the spare rows."""
    group, begin, end, column_block = tile_of_group(
        offsets, groups, rows, width, ROWS, COLUMNS, BAND
    )
    if begin >= end:
        return
    row, column = begin + tl.arange(0, ROWS), block(column_block, COLUMNS)
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    if group < groups:
        source = tl.minimum(row, end - 1)  # Repeating the last row is cheaper than a mask.
        if token_of_row is not None:
            source = tl.load(token_of_row + source)
        first_line = group * (depth if TRANSPOSED else width)
        own_codes, own_scales = codes + first_line * words, scales + first_line * blocks
        for done in range(0, depth, DEPTH):
            step = done + tl.arange(0, DEPTH).to(tl.int64)
            left = tl.load(a + source[:, None] * depth + step[None, :], step[None, :] < depth, 0.0)
            if TRANSPOSED:
                right = _weights(
                    own_codes, own_scales, levels, step, column_block * COLUMNS,
                    depth, width, words, blocks, COLUMNS, PER_WORD, BLOCK, FP8,
                ).to(left.dtype)  # fmt: skip
            else:
                right = _weights(
                    own_codes, own_scales, levels, column, done,
                    width, depth, words, blocks, DEPTH, PER_WORD, BLOCK, FP8,
                ).to(left.dtype).trans()  # fmt: skip
            total = tl.dot(left, right, total, input_precision=PRECISION)
        if bias is not None:
            added = tl.load(bias + group * width + column, column < width, other=0.0)
            total += added.to(tl.float32)[None, :]
    inside = (row[:, None] < end) & (column[None, :] < width)
    tl.store(out + row[:, None] * width + column[None, :], total, inside)
