"""Checks of sorting, seats, gather and combine."""

from collections import Counter

import torch
from torch import Tensor

from moe_backends.conformance.oracle import assert_equal, assert_rounded, require
from moe_backends.interface import Backend
from moe_backends.records import Plan, sum_dtype

_SHAPES = [(0, 2, 3), (1, 1, 1), (8, 8, 130), (13, 5, 2), (150, 3, 7), (70, 1, 2000)]  # T, k, G


def check_sort(backend: Backend, ids: Tensor, groups: int, tight: bool) -> Plan:
    live = sorted((e, i) for i, e in enumerate(ids.flatten().tolist()) if e >= 0)
    plan = backend.sort(ids, groups, len(live) if tight else ids.numel())
    order = [i for _, i in live] + [i for i, e in enumerate(ids.flatten().tolist()) if e < 0]
    require(plan.order.tolist() == order[: len(live) if tight else None], "wrong order")
    starts = [sum(e < group for e, _ in live) for group in range(groups + 1)]
    require(plan.offsets.tolist() == starts, "wrong offsets")
    return plan


def check_moves(backend: Backend, ids: Tensor, plan: Plan, width: int, dtype: torch.dtype) -> None:
    live, x = int((ids >= 0).sum()), torch.randn(ids.shape[0], width).to(dtype)
    rows = backend.gather(x, plan)
    assert_equal(rows[:live], x[plan.order[:live] // ids.shape[1]], "gathered rows")
    require(len(rows) == len(plan.order) and not rows[live:].any(), "spare rows are not zero")

    weights = torch.rand(ids.shape, dtype=sum_dtype(dtype)).where(ids >= 0, torch.nan)
    rows[live:] = torch.nan
    total, count = weights.nan_to_num().double().sum(1, True), (ids >= 0).sum(1, True)
    assert_rounded(backend.combine(rows, plan, weights), x.double() * total, dtype, "weighted sum")
    assert_rounded(backend.combine(rows, plan), x.double() * count, dtype, "sum")


def sorting(backend: Backend) -> None:
    for tokens, k, groups in _SHAPES:
        check_sort(backend, torch.randint(-1, groups, (k, tokens)).T, groups, tight=k == 3)
    check_sort(backend, torch.full((40, 2), -1), 3, tight=True)


def seats(backend: Backend) -> None:
    for tokens, k, groups in _SHAPES:
        ids, taken = torch.randint(-1, groups, (tokens, k)), Counter[int]()
        places = []
        for group in ids.T.flatten().tolist():
            places.append(taken[group])
            taken[group] += 1
        expected = torch.tensor(places, dtype=torch.int64).view(k, tokens).T
        assert_equal(backend.seats(ids, groups)[ids >= 0], expected[ids >= 0], "seats")


def gather_and_combine(backend: Backend, dtype: torch.dtype) -> None:
    for tokens, k, width, tight in [(0, 2, 5, False), (21, 3, 131, False), (9, 1, 1, True)]:
        ids = torch.randint(-1, 4, (tokens, k))
        check_moves(backend, ids, check_sort(backend, ids, 4, tight), width, dtype)


IN_EACH_DTYPE = (gather_and_combine,)
ONCE = (sorting, seats)
