"""The operators in terms that ONNX has, and that `torch.func` can differentiate. They are slow.

This module stands in for the backend whenever `_torch.spelt_out` says so. It has no fused gate and
no fused MLP, so their callers ask that too, and take the steps one by one.
"""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from moe_backends import reference
from moe_backends.quantized import Quantized
from moe_backends.records import Plan, widened

glu = reference.glu


def linear(x: Tensor, w: Tensor) -> Tensor:
    return widened(x) @ widened(w).T


def top_k(scores: Tensor, k: int) -> Tensor:
    return scores.topk(k, dim=1).indices  # ONNX's TopK breaks ties by index, unlike torch's.


def sort(ids: Tensor, groups: int, rows: int) -> Plan:
    keys = ids.flatten().where(ids.flatten() >= 0, groups)
    order = keys.topk(keys.shape[0], largest=False).indices
    offsets = (keys < torch.arange(groups + 1, device=ids.device)[:, None]).sum(1)
    return Plan(order[:rows], offsets, *ids.shape)


def seats(ids: Tensor, groups: int) -> Tensor:
    return reference.seats(ids, sort(ids.T.reshape(-1, 1), groups, ids.numel()))


def gather(x: Tensor, plan: Plan) -> Tensor:
    return x[plan.token_of_row()].where(plan.is_live()[:, None], 0)


def combine(rows: Tensor, plan: Plan, weights: Tensor | None) -> Tensor:
    chosen = F.pad(rows, (0, 0, 1, 0))[plan.row_of_assignment() + 1]
    return (chosen if weights is None else chosen * weights[..., None]).sum(1).to(rows.dtype)


def grouped_mm(a: Tensor, w: Tensor, offsets: Tensor, bias: Tensor | None) -> Tensor:
    rows = torch.arange(a.shape[0], device=a.device)
    y = a.new_zeros(a.shape[0], w.shape[1])
    for group, (begin, end) in enumerate(pairwise(offsets.unbind())):
        mine = ((rows >= begin) & (rows < end)).nonzero()[:, 0]
        product = a[mine] @ w[group].T
        y = y.index_put((mine,), product if bias is None else product + bias[group])
    return y


def quantized_mm(
    a: Tensor, w: Quantized, offsets: Tensor, bias: Tensor | None, transposed: bool
) -> Tensor:
    raise ValueError("ONNX export and torch.func lack quantised experts; call dequantize_experts")


def grouped_mm_fp8(a: Tensor, w: Tensor, offsets: Tensor, bias: Tensor | None) -> Tensor:
    raise ValueError("fp8 is True, which ONNX export and torch.func lack; set it to False")


# These stand in for the operators that check values, since ONNX has no assertions.


def checked_ids(ids: Tensor, *_: object) -> Tensor:
    return ids


def checked_order(order: Tensor, *_: object) -> Tensor:
    return order


def offsets_of(counts: Tensor, rows: int) -> Tensor:
    return F.pad(counts.cumsum(0), (1, 0))
