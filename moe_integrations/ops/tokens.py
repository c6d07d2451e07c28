"""Choosing experts for tokens, sorting tokens into rows, and summing rows into tokens."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from moe_backends import Backend, Plan
from moe_backends._torch import promise, spelt_out
from moe_backends.checks import check_plan, check_range
from moe_backends.gating import normalized
from moe_backends.records import sum_dtype
from moe_integrations._checks import check_int
from moe_integrations.ops.library import Operator, saving


def route(
    scores: Tensor, k: int, *, normalize: bool = False, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """scores [T, E] -> each token's k best (ids, weights), both [T, k]; ties to the lower index."""
    check_int("k", k, 1, scores.shape[-1])
    ids = top_k(scores, k, backend)
    weights = scores.gather(1, ids)
    return ids, normalized(weights) if normalize else weights


def combine(
    rows: Tensor, plan: Plan, weights: Tensor | None = None, *, backend: str = "auto"
) -> Tensor:
    weights = None if weights is None else weights.to(sum_dtype(rows.dtype))
    return _combine(rows, weights, *plan, backend)


def as_rows(x: Tensor) -> Tensor:
    """[..., D] -> [T, D]"""
    return x if x.ndim == 2 else x.reshape(-1, x.shape[-1])


def top_k(scores: Tensor, k: int, backend: str) -> Tensor:
    return _top_k(scores.detach(), k, backend)


def sort(ids: Tensor, groups: int, rows: int | None, backend: str) -> Plan:
    """Sorts ids [T, k] into `rows` rows, enough for those that are not -1. None is T · k."""
    rows = ids.numel() if rows is None else rows
    order, offsets = _sort(ids, groups, rows, backend)
    return Plan(order, offsets, ids.shape[0], ids.shape[1])


def gather(x: Tensor, plan: Plan, backend: str) -> Tensor:
    return _gather(x, *plan, backend)


def without_spare_rows(plan: Plan) -> Plan:
    live: Any = plan.offsets[-1].item()
    promise(live >= 0)
    promise(live <= plan.order.shape[0])
    return Plan(plan.order[:live], plan.offsets, plan.tokens, plan.top_k)


def count(ids: Tensor, groups: int) -> Tensor:
    """ids [B, n] in [-1, groups) -> int64 [B, groups]. Unlike bincount, it does not wait."""
    counts = ids.new_zeros(ids.shape[0], groups + 1)
    return counts.scatter_add(1, ids + 1, torch.ones_like(ids))[:, 1:]


def checked_plan(plan: Plan) -> Plan:
    """`plan`, once its values are known to be in range."""
    if plan.order.is_cpu and not spelt_out():  # On the CPU, the backend checks them.
        return plan
    return Plan(_checked_order(*plan), plan.offsets, plan.tokens, plan.top_k)


def offsets_of(counts: Tensor, rows: int) -> Tensor:
    """counts [G] -> offsets [G + 1], once the counts are known to add up to `rows`."""
    if counts.is_floating_point() or counts.dtype == torch.bool or counts.ndim != 1:
        raise TypeError(f"counts is {counts.dtype} {list(counts.shape)}; it must be 1-D integers")
    return _offsets_of(counts, rows)


@Operator
def _top_k(scores: Tensor, k: int, backend: Backend) -> Tensor:
    return backend.top_k(scores, k)


@Operator
def _sort(ids: Tensor, groups: int, rows: int, backend: Backend) -> tuple[Tensor, Tensor]:
    plan = backend.sort(ids, groups, rows)
    return plan.order, plan.offsets


@Operator
def seats(ids: Tensor, groups: int, backend: Backend) -> Tensor:
    return backend.seats(ids, groups)


@Operator
def checked_ids(ids: Tensor, experts: int, name: str = "routing.ids") -> Tensor:
    """`ids`, once they are known to be in [-1, experts)."""
    check_range(name, ids, -1, experts)
    return ids.clone()


@Operator
def _checked_order(order: Tensor, offsets: Tensor, tokens: int, k: int) -> Tensor:
    check_plan(Plan(order, offsets, tokens, k))
    return order.clone()


@Operator
def _offsets_of(counts: Tensor, rows: int) -> Tensor:
    offsets = F.pad(counts.cumsum(0), (1, 0))
    check_range(f"counts, for {rows} rows,", counts, 0, rows + 1)
    check_range(f"the sum of counts, for {rows} rows,", offsets[-1:], rows, rows + 1)
    return offsets


@Operator
def _gather(
    x: Tensor, order: Tensor, offsets: Tensor, tokens: int, k: int, backend: Backend
) -> Tensor:
    return backend.gather(x, Plan(order, offsets, tokens, k))


@Operator
def _combine(
    rows: Tensor,
    weights: Tensor | None,
    order: Tensor,
    offsets: Tensor,
    tokens: int,
    k: int,
    backend: Backend,
) -> Tensor:
    return backend.combine(rows, Plan(order, offsets, tokens, k), weights)


_top_k.register_fake(lambda scores, k, _: scores.new_empty(scores.shape[0], k, dtype=torch.int64))
_sort.register_fake(lambda ids, groups, rows, _: (ids.new_empty(rows), ids.new_empty(groups + 1)))
seats.register_fake(lambda ids, *_: ids.new_empty(ids.shape))
checked_ids.register_fake(lambda ids, *_: torch.empty_like(ids))
_checked_order.register_fake(lambda order, *_: torch.empty_like(order))
_offsets_of.register_fake(lambda counts, _: counts.new_empty(len(counts) + 1, dtype=torch.int64))
_gather.register_fake(lambda x, order, *_: x.new_empty(order.shape[0], x.shape[1]))
_combine.register_fake(lambda rows, _w, _o, _f, tokens, *_: rows.new_empty(tokens, rows.shape[1]))


def _gather_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _combine(grad, None, *ctx.saved_tensors, *ctx.rest), *[None] * 5


def _save_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, weights, order, offsets, *ctx.rest = inputs
    ctx.save_for_backward(None if weights is None else rows, weights, order, offsets)


def _combine_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, weights, order, offsets = ctx.saved_tensors
    drows, dweights = _gather(grad, order, offsets, *ctx.rest), None
    if weights is not None:
        live = Plan(order, offsets, *ctx.rest[:2]).is_live()
        if ctx.needs_input_grad[1]:
            by_row = (drows.to(weights.dtype) * rows).sum(1).where(live, 0)
            dweights = weights.new_zeros(weights.numel()).scatter(0, order, by_row).view_as(weights)
        drows = (drows * weights.flatten()[order].where(live, 0)[:, None]).to(grad.dtype)
    return drows, dweights, *[None] * 5


_gather.register_autograd(_gather_backward, saving(1, 3))
_combine.register_autograd(_combine_backward, _save_combine)
