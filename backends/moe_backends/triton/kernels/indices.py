"""Which part of the work is this program's."""

import triton
import triton.language as tl


@triton.jit
def block(index, SIZE: tl.constexpr):
    """The int64 indices of block number `index`."""
    return index.to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def tile(width, COLUMNS: tl.constexpr):
    """This program's (row block, column block). Neighbours share their rows, which stay cached."""
    across = (width + COLUMNS - 1) // COLUMNS
    return tl.program_id(0) // across, tl.program_id(0) % across


@triton.jit
def rows_of_group(offsets, groups, rows, row_block, ROWS: tl.constexpr):
    """The group that owns a block of rows, the block's first row, and the group's end.

    Group g's blocks are numbered from offsets[g] // ROWS + g, which leaves each group enough and
    needs no prefix sum. A block that is left over is empty. The spare rows are group `groups`.
    """
    group = tl.cast(0, tl.int64)
    last = tl.cast(groups, tl.int64)
    while group < last:
        middle = (group + last + 1) // 2
        reached = tl.load(offsets + middle) // ROWS + middle <= row_block
        group = tl.where(reached, middle, group)
        last = tl.where(reached, last, middle - 1)
    start = tl.load(offsets + group)
    end = tl.load(offsets + group + 1, group < groups, other=rows)
    return group, start + (row_block - start // ROWS - group) * ROWS, end
