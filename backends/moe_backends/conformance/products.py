"""Checks of the grouped products and the gated units."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moe_backends.conformance import oracle
from moe_backends.conformance.oracle import TOLERANCE, assert_near, assert_rounded, exact, require
from moe_backends.interface import Backend

SPARE = 2


def by_group(a: Tensor, w: Tensor, bias: Tensor | None, counts: Sequence[int]) -> Tensor:
    *parts, _ = a.double().split([*counts, SPARE])
    rows = [p @ w[g].double().T + (0 if bias is None else bias[g]) for g, p in enumerate(parts)]
    return torch.cat([*rows, torch.zeros(SPARE, w.shape[1])])


def check_products(
    backend: Backend, counts: Sequence[int], depth: int, width: int, dtype: torch.dtype
) -> None:
    a, dy = (torch.randn(sum(counts) + SPARE, n).to(dtype) for n in (depth, width))
    a[-SPARE:] = dy[-SPARE:] = torch.nan
    w, bias = torch.randn(len(counts), width, depth).to(dtype), torch.randn(len(counts), width)
    offsets, bias = torch.tensor([0, *counts]).cumsum(0), bias.to(dtype)
    assert_rounded(
        backend.grouped_mm(a, w, offsets, bias), by_group(a, w, bias, counts), dtype, "y"
    )
    da = backend.grouped_mm(dy, w.mT, offsets)
    assert_rounded(da, by_group(dy, w.mT, None, counts), dtype, "the transposed product")
    parts = zip(*(t.double().split([*counts, SPARE])[:-1] for t in (dy, a)), strict=True)
    dw = torch.stack([left.T @ right for left, right in parts])
    assert_rounded(backend.grouped_weight_grad(a, dy, offsets), dw, dtype, "the weights' gradient")


def grouped_products(backend: Backend, dtype: torch.dtype) -> None:
    check_products(backend, [3, 0, 17, 1], 133, 70, dtype)
    check_products(backend, [127, 0, 130], 72, 136, dtype)
    check_products(backend, [0, 0], 5, 3, dtype)


def fp8_products(backend: Backend, dtype: torch.dtype) -> None:
    def on_the_grid(*shape: int) -> Tensor:
        """Rows of fp8 values, each at its own scale."""
        values = oracle.nearest_fp8(100 * torch.randn(shape))
        values[..., 0] = 448
        scales = 2.0 ** torch.randint(-10, -7, (*shape[:-1], 1))
        return values * scales

    for counts, depth, width in [([3, 0, 9], 37, 20), ([140, 7], 160, 48)]:
        a, w = on_the_grid(sum(counts) + SPARE, depth), on_the_grid(len(counts), width, depth)
        offsets, bias = torch.tensor([0, *counts]).cumsum(0), torch.randn(w.shape[:2]).to(dtype)
        # By less than half a step of fp8, so only a product that rounds gets the answer.
        moved = (torch.cat([t[..., :1], 1.025 * t[..., 1:]], -1).to(dtype) for t in (a, w))
        y = backend.grouped_mm_fp8(next(moved), next(moved), offsets, bias)
        require(y.dtype == dtype, f"y has dtype {y.dtype}")
        tolerance = max(TOLERANCE[dtype], 2**-10)  # Hopper's fp8 sums are shorter than fp32.
        assert_near(y, by_group(a, w, bias, counts), tolerance, "y")


def gated_units(backend: Backend, dtype: torch.dtype) -> None:
    for rows, width, block, scaled, clamp in [
        (17, 130, 130, True, None),
        (3, 12, 1, False, (2.0, 1.5, 0.5)),
        (3, 12, 4, True, (7.0, 1.702, 1.0)),
        (0, 4, 4, True, None),
    ]:
        pre, dy = (4 * torch.randn(rows, 2 * width)).to(dtype), torch.randn(rows, width).to(dtype)
        scales = torch.randn(rows).to(dtype) if scaled else None
        values, factors = exact(pre), exact(torch.ones(rows) if scales is None else scales)
        a, b = values.view(rows, width // block, 2, block).unbind(2)
        y = oracle.clamped_swiglu(a, b, *clamp) if clamp else oracle.GATED["swiglu"](a, b)
        y = y.flatten(1) * factors[:, None]
        y.backward(dy.double())
        assert_rounded(backend.glu(pre, scales, block, clamp), y, dtype, "y")
        dpre, dscales = backend.glu_backward(dy, pre, scales, block, clamp)
        assert_rounded(dpre, values.grad, dtype, "the gradient of pre")
        assert_rounded(dscales, factors.grad if scaled else torch.empty(0), dtype, "that of scales")


IN_EACH_DTYPE = (grouped_products, fp8_products, gated_units)
ONCE = ()
