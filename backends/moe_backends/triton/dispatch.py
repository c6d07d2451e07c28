"""Launches the sort, and the moves between tokens and rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_backends.records import Plan
from moe_backends.triton import kernels
from moe_backends.triton.architecture import Architecture
from moe_backends.triton.launch import ROW_TILE, THREADS, blocks, contiguous, launch, row_tiles

MAX_GROUPS = 512  # The sort's table has a count for each group and block of ids.
_IDS = 64  # A program compares every pair of its ids.


class Index(NamedTuple):
    """A plan, in the forms that kernels read. -1 is a dead assignment or a spare row."""

    row_of_assignment: Tensor  # [T, k]
    token_of_row: Tensor  # [N]
    weight_of_row: Tensor | None  # [N]


def _starts(arch: Architecture, ids: Tensor, groups: int) -> tuple[Tensor, int]:
    """The first row of each program's share of each group, and the number of programs."""
    programs = blocks(ids.numel(), _IDS)
    table = ids.new_empty(1 + (groups + 1) * programs)
    launch(
        arch, kernels.dispatch.count_groups, programs, ids, table, ids.numel(), groups, SIZE=_IDS
    )
    return table.cumsum(0), programs


def sort(arch: Architecture, ids: Tensor, groups: int) -> Plan:
    ids, count = ids.contiguous(), ids.numel()
    order, offsets = ids.new_empty(count), ids.new_empty(groups + 1)
    if count <= _IDS:
        launch(arch, kernels.dispatch.sort_few, 1, ids, order, offsets, count, groups, SIZE=_IDS)
    else:
        starts, programs = _starts(arch, ids, groups)
        arguments = ids, starts, order, offsets, None, count, groups
        launch(arch, kernels.dispatch.place, programs, *arguments, SIZE=_IDS)
    return Plan(order, offsets, *ids.shape)


def seats(arch: Architecture, ids: Tensor, groups: int) -> Tensor:
    queue = ids.T.contiguous()
    (starts, programs), places = _starts(arch, queue, groups), torch.empty_like(queue)
    arguments = queue, starts, None, None, places, ids.numel(), groups
    launch(arch, kernels.dispatch.place, programs, *arguments, SIZE=_IDS)
    return places.T.contiguous()


def index_rows(
    arch: Architecture, plan: Plan, weights: Tensor | None = None, *, from_sort: bool = False
) -> Index:
    """A plan `from_sort` names no assignment twice. One made by hand may, in its spare rows."""
    rows = plan.order.shape[0]
    complete = from_sort and rows == plan.tokens * plan.top_k
    index = Index(
        plan.order.new_empty(plan.tokens, plan.top_k),
        plan.order.new_empty(rows),
        None if weights is None else weights.new_empty(rows),
    )
    if not complete:  # Otherwise each assignment has a row that writes it.
        index.row_of_assignment.fill_(-1)
    launch(
        arch, kernels.dispatch.index_rows, blocks(rows, THREADS),
        *contiguous(plan.order, plan.offsets, weights), *index,
        rows, plan.offsets.shape[0] - 1, plan.top_k, COMPLETE=complete, SIZE=THREADS,
    )  # fmt: skip
    return index


def unsort_sums(arch: Architecture, parts: Tensor, index: Index) -> Tensor:
    """fp32 parts [P, N] -> [T, k]: their sum in each assignment's row, or 0 if it has none."""
    sums = parts.new_empty(index.row_of_assignment.shape)
    launch(
        arch, kernels.dispatch.unsort_sums, blocks(sums.numel(), THREADS),
        parts, index.row_of_assignment, sums, sums.numel(), parts.shape[1], parts.shape[0],
        SIZE=THREADS,
    )  # fmt: skip
    return sums


def gather(arch: Architecture, x: Tensor, token_of_row: Tensor) -> Tensor:
    rows = x.new_empty(token_of_row.shape[0], x.shape[1])
    arguments = x.contiguous(), token_of_row, rows, *rows.shape
    launch(arch, kernels.dispatch.gather, row_tiles(rows), *arguments, **ROW_TILE)
    return rows


def combine(arch: Architecture, rows: Tensor, index: Index, weights: Tensor | None) -> Tensor:
    tokens, k = index.row_of_assignment.shape
    y = rows.new_empty(tokens, rows.shape[1])
    rows = rows if rows.stride(1) == 1 else rows.contiguous()  # They may be part of a message.
    arguments = rows, *contiguous(index.row_of_assignment, weights), y, tokens, k
    arguments += y.shape[1], rows.stride(0)
    launch(arch, kernels.dispatch.combine, row_tiles(y), *arguments, **ROW_TILE)
    return y
