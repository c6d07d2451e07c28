"""The operators in plain torch, for every device and dtype. They define the right answer.

interface.py gives the shapes. The products loop over the groups, so they read the offsets from
the device; the other operators never wait for it.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from moe_backends.activations import ACTIVATIONS, Activation, clamped_swiglu, formula_of, in_torch
from moe_backends.quantized import Quantized, dequantize
from moe_backends.records import FP8, MLPParameters, Plan, sum_dtype


def top_k(scores: Tensor, k: int) -> Tensor:
    # torch.topk does not break ties by index.
    return scores.argsort(dim=1, descending=True, stable=True)[:, :k].contiguous()


def sort(ids: Tensor, groups: int) -> Plan:
    keys, order = ids.flatten().remainder(groups + 1).sort(stable=True)  # -1 goes last.
    offsets = torch.searchsorted(keys, torch.arange(groups + 1, device=ids.device))
    return Plan(order, offsets, *ids.shape)


def seats(ids: Tensor, by_choice: Plan) -> Tensor:
    """`by_choice` sorts the transposed ids."""
    rows = by_choice.row_of_assignment().view(ids.shape[1], ids.shape[0]).T
    return (rows - by_choice.offsets[ids.clamp(min=0)]).contiguous()


def gather(x: Tensor, plan: Plan) -> Tensor:
    return x.index_select(0, plan.token_of_row()).masked_fill_(~plan.is_live()[:, None], 0)


def combine(rows: Tensor, plan: Plan, weights: Tensor | None) -> Tensor:
    # A sum for each token, not index_add, whose order is not fixed on a GPU.
    table = F.pad(rows.to(sum_dtype(rows.dtype)), (0, 0, 1, 0))
    bags = plan.row_of_assignment() + 1
    y = F.embedding_bag(bags, table, mode="sum", per_sample_weights=weights, padding_idx=0)
    return y.to(rows.dtype)


def _rows_by_group(offsets: Tensor) -> Iterator[tuple[int, slice]]:
    for group, (begin, end) in enumerate(pairwise(offsets.tolist())):
        if begin < end:
            yield group, slice(begin, end)


def _linear(a: Tensor, w: Tensor, bias: Tensor | None, group: int) -> Tensor:
    return F.linear(a, w[group], None if bias is None else bias[group])


def grouped_mm(a: Tensor, w: Tensor, offsets: Tensor, bias: Tensor | None) -> Tensor:
    y = a.new_zeros(a.shape[0], w.shape[1])
    for group, rows in _rows_by_group(offsets):
        y[rows] = _linear(a[rows], w, bias, group)
    return y


def grouped_mm_fp8(a: Tensor, w: Tensor, offsets: Tensor, bias: Tensor | None) -> Tensor:
    def rounded(rows: Tensor) -> Tensor:
        return dequantize_rows(*quantize_rows(rows), sum_dtype(rows.dtype))

    bias = None if bias is None else bias.to(sum_dtype(a.dtype))
    return grouped_mm(rounded(a), rounded(w.flatten(0, 1)).view(w.shape), offsets, bias).to(a.dtype)


def quantized_mm(
    a: Tensor, w: Quantized, offsets: Tensor, bias: Tensor | None, transposed: bool
) -> Tensor:
    y = a.new_zeros(a.shape[0], w.shape[2 if transposed else 1])
    for group, rows in _rows_by_group(offsets):
        matrix = dequantize(w.matrix(group), a.dtype)
        y[rows] = F.linear(
            a[rows], matrix.T if transposed else matrix, None if bias is None else bias[group]
        )
    return y


def grouped_weight_grad(a: Tensor, dy: Tensor, offsets: Tensor) -> Tensor:
    grad = a.new_zeros(offsets.shape[0] - 1, dy.shape[1], a.shape[1])
    for group, rows in _rows_by_group(offsets):
        grad[group] = dy[rows].T @ a[rows]
    return grad


def expert_mlp(
    x: Tensor, weights: Tensor, plan: Plan, parameters: MLPParameters, activation: str, save: bool
) -> tuple[Tensor, Tensor]:
    w_in, w_out, bias_in, bias_out = parameters
    unit = in_torch(formula_of(activation))
    token_of_row, weight_of_row = plan.token_of_row(), weights.flatten()[plan.order, None]
    y = weights.new_zeros(plan.tokens, w_out.shape[1])
    saved = x.new_zeros(plan.order.shape[0] if save else 0, w_in.shape[1])
    for expert, rows in _rows_by_group(plan.offsets):
        pre = _linear(x[token_of_row[rows]], w_in, bias_in, expert)
        hidden = unit.forward(pre.to(weights.dtype)).to(x.dtype)
        output = _linear(hidden, w_out, bias_out, expert)
        y.index_add_(0, token_of_row[rows], output * weight_of_row[rows])
        if save:
            saved[rows] = pre
    return y.to(x.dtype), saved


def expert_mlp_backward(
    dy: Tensor,
    saved: Tensor,
    x: Tensor,
    weights: Tensor,
    plan: Plan,
    parameters: MLPParameters,
    activation: str,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    w_in, w_out, _, bias_out = parameters
    unit = in_torch(formula_of(activation))
    token_of_row, weight_of_row = plan.token_of_row(), weights.flatten()[plan.order, None]
    dx = weights.new_zeros(x.shape) if wanted[0] else None
    dweights = weights.new_zeros(weights.shape) if wanted[1] else None
    dw_in, dw_out, dbias_in, dbias_out = (
        torch.zeros_like(parameter) if want and parameter is not None else None
        for parameter, want in zip(parameters, wanted[2:], strict=True)
    )
    for expert, rows in _rows_by_group(plan.offsets):
        tokens, weight = token_of_row[rows], weight_of_row[rows]
        doutput, pre = dy[tokens], saved[rows].to(weights.dtype)
        hidden = unit.forward(pre)
        dhidden = (doutput @ w_out[expert]).to(weights.dtype)  # Before the routing weight.
        dpre = unit.backward(dhidden * weight, pre).to(x.dtype)
        if dx is not None:
            dx.index_add_(0, tokens, (dpre @ w_in[expert]).to(dx.dtype))
        if dweights is not None:
            dweight = (dhidden * hidden).sum(1)
            if bias_out is not None:
                dweight += (doutput.to(weights.dtype) * bias_out[expert]).sum(1)
            dweights.view(-1)[plan.order[rows]] = dweight
        if dw_in is not None:
            dw_in[expert] = dpre.T @ x[tokens]
        if dw_out is not None:
            dw_out[expert] = doutput.T @ (hidden * weight).to(x.dtype)
        if dbias_in is not None:
            dbias_in[expert] = dpre.sum(0)
        if dbias_out is not None:
            dbias_out[expert] = (doutput * weight).sum(0)
    return [None if dx is None else dx.to(x.dtype), dweights, dw_in, dw_out, dbias_in, dbias_out]


def _glu(clamp: Sequence[float] | None) -> Activation:
    return in_torch(clamped_swiglu(*clamp)) if clamp else ACTIVATIONS["swiglu"]


def _in_blocks(rows: Tensor, block: int) -> Tensor:
    return rows.to(sum_dtype(rows.dtype)).unflatten(1, (rows.shape[1] // block, block))


def glu(pre: Tensor, scales: Tensor | None, block: int, clamp: Sequence[float] | None) -> Tensor:
    y = _glu(clamp).forward(_in_blocks(pre, 2 * block)).flatten(1)
    return (y if scales is None else y * scales[:, None]).to(pre.dtype).contiguous()


def glu_backward(
    dy: Tensor, pre: Tensor, scales: Tensor | None, block: int, clamp: Sequence[float] | None
) -> tuple[Tensor, Tensor]:
    grad, blocks, dscales = _in_blocks(dy, block), _in_blocks(pre, 2 * block), pre.new_empty(0)
    if scales is not None:
        dscales = (grad * _glu(clamp).forward(blocks)).sum((1, 2)).to(pre.dtype)
        grad = grad * scales[:, None, None]
    return _glu(clamp).backward(grad, blocks).flatten(1).to(pre.dtype).contiguous(), dscales


def _bit_shifts(device: torch.device) -> Tensor:
    return torch.arange(7, -1, -1, dtype=torch.uint8, device=device)


def pack_signs(x: Tensor) -> Tensor:
    bits = F.pad((x.flatten() >= 0).to(torch.uint8), (0, -x.numel() % 8))
    return (bits.view(-1, 8) << _bit_shifts(x.device)).sum(1, dtype=torch.uint8)


def unpack_signs(bits: Tensor, n: int) -> Tensor:
    positive = (bits[:, None] >> _bit_shifts(bits.device)) & 1
    return positive.flatten()[:n].float() * 2 - 1


def root_mean_square(x: Tensor) -> Tensor:
    return (x.square().sum() / max(x.numel(), 1)).sqrt()


def feed_back(x: Tensor, error: Tensor, scale: Tensor) -> None:
    total = x + error
    total -= torch.where(total >= 0, scale, -scale)
    torch.where(scale.isfinite(), total, error, out=error)


def scaled_sum(signs: Tensor, scales: Tensor) -> Tensor:
    first, *rest = signs.view(*scales.shape, signs.numel() // scales.numel()) * scales[..., None]
    return sum(rest, first).flatten()


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    x, largest = x.float(), torch.finfo(FP8).max
    scales = (x.abs().amax(1) / largest).clamp(min=torch.finfo(torch.float32).tiny)
    return (x / scales[:, None]).to(FP8).view(torch.uint8).contiguous(), scales


def dequantize_rows(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return (codes.view(FP8).float() * scales[:, None]).to(dtype).contiguous()
