"""torch's products, between our gather, activation and combine.

They serve where torch has matrix instructions that the C++ lacks. Arguments come checked.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from moe_backends.cpu.library import DTYPES, activation_argument
from moe_backends.records import MLPParameters, Plan

if TYPE_CHECKING:
    from moe_backends.cpu.backend import CpuBackend

# With less than this for the mean expert, starting a product costs more than the instructions gain.
_LEAST_ROWS, _LEAST_MULTIPLICATIONS = 32, 2**22


def are_worth_it(rows: int, groups: int, weights_each: int) -> bool:
    return rows >= _LEAST_ROWS * groups and rows * weights_each >= _LEAST_MULTIPLICATIONS * groups


@torch.no_grad()  # Autograd refuses `out=`.
def grouped_mm(a: Tensor, w: Tensor, offsets: Tensor, bias: Tensor | None = None) -> Tensor:
    y = a.new_empty(a.shape[0], w.shape[1])
    y[int(offsets[-1]) :] = 0
    for group, rows in _rows_by_group(offsets):
        if rows.start == rows.stop:
            continue
        if bias is None:
            torch.mm(a[rows], w[group].T, out=y[rows])
        else:
            torch.addmm(bias[group], a[rows], w[group].T, out=y[rows])
    return y


@torch.no_grad()
def grouped_weight_grad(a: Tensor, dy: Tensor, offsets: Tensor) -> Tensor:
    grad = a.new_empty(offsets.shape[0] - 1, dy.shape[1], a.shape[1])
    for group, rows in _rows_by_group(offsets):
        torch.mm(dy[rows].T, a[rows], out=grad[group])
    return grad


def expert_mlp(
    backend: "CpuBackend",
    x: Tensor,
    weights: Tensor,
    plan: Plan,
    parameters: MLPParameters,
    activation: str,
    save: bool,
) -> tuple[Tensor, Tensor]:
    w_in, w_out, bias_in, bias_out = parameters
    pre = grouped_mm(x.index_select(0, plan.token_of_row()), w_in, plan.offsets, bias_in)
    hidden = x.new_empty(pre.shape[0], w_out.shape[2])
    setting = torch.get_num_threads(), DTYPES[x.dtype], activation_argument(activation)
    backend.call("moe_activate", *setting, *hidden.shape, pre, hidden)
    y = _combine(backend, grouped_mm(hidden, w_out, plan.offsets, bias_out), plan, weights)
    return y, pre if save else pre.new_empty(0, pre.shape[1])


def expert_mlp_backward(
    backend: "CpuBackend",
    dy: Tensor,
    saved: Tensor,
    x: Tensor,
    weights: Tensor,
    plan: Plan,
    parameters: MLPParameters,
    activation: str,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    w_in, w_out, bias_in, bias_out = parameters
    offsets, live = plan.offsets, plan.order[: int(plan.offsets[-1])]
    tokens, weight_of_row = live // plan.top_k, weights.flatten()[live]
    doutputs = dy.index_select(0, tokens)
    hidden = grouped_mm(doutputs, w_out.mT, offsets)  # Its gradient, until the kernel replaces it.
    dpre, dweight_of_row = x.new_empty(len(live), saved.shape[1]), torch.empty_like(weight_of_row)
    arrays = saved, weight_of_row, hidden, dpre, dweight_of_row
    setting = torch.get_num_threads(), DTYPES[x.dtype], activation_argument(activation)
    backend.call("moe_activate_backward", *setting, *hidden.shape, *arrays)

    def like(w: Tensor, a: Tensor, dout: Tensor) -> Tensor:
        if w.is_contiguous():
            return grouped_weight_grad(a, dout, offsets)
        return grouped_weight_grad(dout, a, offsets).mT

    def summed(rows: Tensor, factors: Tensor) -> Tensor:
        return grouped_weight_grad(factors.to(x.dtype)[:, None], rows, offsets)[..., 0]

    grads: list[Tensor | None] = [None] * 6
    if wanted[0]:
        grads[0] = _combine(backend, grouped_mm(dpre, w_in.mT, offsets), plan, None)
    if wanted[1]:
        if bias_out is not None:
            dweight_of_row += grouped_mm(doutputs, bias_out[:, None], offsets)[:, 0]
        by_assignment = weights.new_zeros(weights.numel()).scatter_(0, live, dweight_of_row)
        grads[1] = by_assignment.view(weights.shape)
    if wanted[2]:
        grads[2] = like(w_in, x.index_select(0, tokens), dpre)
    if wanted[3]:
        grads[3] = like(w_out, hidden, doutputs)
    if wanted[4] and bias_in is not None:
        grads[4] = summed(dpre, torch.ones_like(weight_of_row))
    if wanted[5] and bias_out is not None:
        grads[5] = summed(doutputs, weight_of_row)
    return grads


def _combine(backend: "CpuBackend", rows: Tensor, plan: Plan, weights: Tensor | None) -> Tensor:
    """`backend.combine` would check the plan again."""
    y = rows.new_empty(plan.tokens, rows.shape[1])
    arguments = rows, plan.row_of_assignment(), weights, plan.tokens, plan.top_k, y.shape[1], y
    backend.call("moe_combine", torch.get_num_threads(), DTYPES[rows.dtype], *arguments)
    return y


def _rows_by_group(offsets: Tensor) -> Iterator[tuple[int, slice]]:
    return enumerate(slice(*ends) for ends in pairwise(offsets.tolist()))
