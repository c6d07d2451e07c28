"""A stable counting sort of the assignments, and moving rows to and from their tokens."""

import triton
import triton.language as tl

from moe_backends.triton.kernels.indices import block, tile


@triton.jit
def _keys(ids, count, groups, SIZE: tl.constexpr):
    """This program's assignments and their groups. Dead ones sort last, and padding after them."""
    index = block(tl.program_id(0), SIZE)
    group = tl.load(ids + index, index < count, other=groups + 1)
    return index, tl.where(group < 0, groups, group).to(tl.int32)


@triton.jit
def _earlier_equals(keys, SIZE: tl.constexpr):
    lane = tl.arange(0, SIZE)
    earlier = (keys[None, :] == keys[:, None]) & (lane[None, :] < lane[:, None])
    return tl.sum(earlier.to(tl.int32), 1)


@triton.jit(do_not_specialize=["count", "groups"])
def count_groups(ids, table, count, groups, SIZE: tl.constexpr):
    """Fills `table` [1 + (groups + 1) · programs], so that its prefix sums are the first row of
    each program's share of each group.
    """
    _, keys = _keys(ids, count, groups, SIZE)
    tl.store(table, 0, tl.program_id(0) == 0)
    for first in range(0, groups + 1, SIZE):
        group = first + tl.arange(0, SIZE)
        members = tl.sum((keys[None, :] == group[:, None]).to(tl.int32), 1)
        cell = 1 + group.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
        tl.store(table + cell, members, group <= groups)


@triton.jit(do_not_specialize=["count", "groups"])
def place(ids, starts, order, offsets, seats, count, groups, SIZE: tl.constexpr):
    """Writes `order` and `offsets`, or each assignment's place within its group in `seats`."""
    index, keys = _keys(ids, count, groups, SIZE)
    inside, line = index < count, starts + keys.to(tl.int64) * tl.num_programs(0)
    row = tl.load(line + tl.program_id(0), inside, other=0) + _earlier_equals(keys, SIZE)
    if order is None:
        tl.store(seats + index, row - tl.load(line, inside, other=0), inside)
    else:
        tl.store(order + row, index, inside)
        if tl.program_id(0) == 0:
            for first in range(0, groups + 1, SIZE):
                group = first + tl.arange(0, SIZE)
                start = tl.load(starts + group.to(tl.int64) * tl.num_programs(0), group <= groups)
                tl.store(offsets + group, start, group <= groups)


@triton.jit(do_not_specialize=["count", "groups"])
def sort_few(ids, order, offsets, count, groups, SIZE: tl.constexpr):
    """The whole sort in one program, for decoding."""
    index, keys = _keys(ids, count, groups, SIZE)
    smaller = tl.sum((keys[None, :] < keys[:, None]).to(tl.int32), 1)
    tl.store(order + smaller + _earlier_equals(keys, SIZE), index, index < count)
    for first in range(0, groups + 1, SIZE):
        group = first + tl.arange(0, SIZE)
        before = tl.sum((keys[None, :] < group[:, None]).to(tl.int32), 1)
        tl.store(offsets + group, before, group <= groups)


@triton.jit(do_not_specialize=["rows", "groups", "k"])
def index_rows(
    order, offsets, weights,
    row_of_assignment, token_of_row, weight_of_row,
    rows, groups, k,
    COMPLETE: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    """`row_of_assignment` comes filled with -1, unless `order` has each assignment once."""
    row = block(tl.program_id(0), SIZE)
    assignment = tl.load(order + row, row < rows, other=0)
    live = row < tl.load(offsets + groups)
    tl.store(
        row_of_assignment + assignment, tl.where(live, row, -1), row < rows if COMPLETE else live
    )
    tl.store(token_of_row + row, tl.where(live, assignment // k, -1), row < rows)
    if weights is not None:
        tl.store(weight_of_row + row, tl.load(weights + assignment, live, other=0.0), row < rows)


@triton.jit(do_not_specialize=["rows"])
def gather(x, token_of_row, out, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row_block, column_block = tile(width, COLUMNS)
    row, column = block(row_block, ROWS)[:, None], block(column_block, COLUMNS)[None, :]
    token = tl.load(token_of_row + row, row < rows, other=-1)
    values = tl.load(x + token * width + column, (token >= 0) & (column < width), other=0.0)
    tl.store(out + row * width + column, values, (row < rows) & (column < width))


@triton.jit(do_not_specialize=["tokens", "k"])
def combine(
    rows, row_of_assignment, weights,
    out,
    tokens, k, width, row_stride,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token_block, column_block = tile(width, COLUMNS)
    token, column = block(token_block, ROWS)[:, None], block(column_block, COLUMNS)[None, :]
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    assignment = token * k
    for _ in range(k):
        row = tl.load(row_of_assignment + assignment, token < tokens, other=-1)
        inside = (row >= 0) & (column < width)
        values = tl.load(rows + row * row_stride + column, inside, other=0.0).to(tl.float32)
        if weights is not None:
            values *= tl.load(weights + assignment, row >= 0, other=0.0)
        total += values
        assignment += 1
    tl.store(out + token * width + column, total, (token < tokens) & (column < width))


@triton.jit(do_not_specialize=["count", "rows", "terms"])
def unsort_sums(parts, row_of_assignment, out, count, rows, terms, SIZE: tl.constexpr):
    """out [count] = the sum of parts [terms, rows] in each assignment's row, or 0 with no row."""
    assignment = block(tl.program_id(0), SIZE)
    row = tl.load(row_of_assignment + assignment, assignment < count, other=-1)
    total = tl.full((SIZE,), 0.0, tl.float32)
    for _ in range(terms):
        total += tl.load(parts + row, row >= 0, other=0.0)
        parts += rows
    tl.store(out + assignment, total, assignment < count)
