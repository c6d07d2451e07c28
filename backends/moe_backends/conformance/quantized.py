"""Checks of the products with quantised weights. The codes are drawn, and read here."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from moe_backends.conformance import experts, oracle, products
from moe_backends.conformance.oracle import assert_rounded
from moe_backends.interface import Backend
from moe_backends.quantized import FORMATS, Quantized

_E2M1 = [(code % 2 / 2 + (code > 1)) * 2.0 ** (max(code // 2, 1) - 1) for code in range(8)]
VALUES = {  # By code. The two that are NaN in fp8 are not drawn.
    "int8": [*range(128), *range(-128, 0)],
    "fp8": [*oracle.FP8_VALUES, torch.nan, *(-value for value in oracle.FP8_VALUES)],
    "int4": [*range(-8, 8)],
    "mxfp4": [*_E2M1, *(-value for value in _E2M1)],
    "nf4": [*FORMATS["nf4"].levels],
}


def drawn(shape: Sequence[int], format: str, block: int | None = None) -> tuple[Quantized, Tensor]:
    """Any codes, also past the last column, and their weights in fp64. A row's norm is near 1."""
    (*leading, columns), values = shape, torch.tensor(VALUES[format], dtype=torch.float64)
    bits, block = 4 if len(values) == 16 else 8, block or FORMATS[format].block
    codes = torch.randint(len(values), (*leading, -(-columns * bits // 32), 32 // bits))
    codes = codes.masked_fill(values[codes].isnan(), 0)
    words = (codes << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)
    size = float(values.nan_to_num().square().mean() * columns) ** -0.5
    scales = size * (0.5 + torch.rand(*leading, -(-columns // block)))
    scales = scales.where(torch.rand(scales.shape) < 0.7, -scales).to(FORMATS[format].scale_dtype)
    weights = values[codes].flatten(-2)[..., :columns] * scales[..., torch.arange(columns) // block]
    return Quantized(words, scales, format, block, columns), weights


def check_products(
    backend: Backend,
    format: str,
    counts: Sequence[int],
    depth: int,
    width: int,
    dtype: torch.dtype,
    block: int | None = None,
) -> None:
    a, dy = (torch.randn(sum(counts) + products.SPARE, n).to(dtype) for n in (depth, width))
    a[-products.SPARE :] = dy[-products.SPARE :] = torch.nan
    (w, exact), offsets = drawn((len(counts), width, depth), format, block), _offsets(counts)
    bias = torch.randn(len(counts), width).to(dtype)
    y, right = backend.quantized_mm(a, w, offsets, bias), products.by_group(a, exact, bias, counts)
    assert_rounded(y, right, dtype, f"y in {format}")
    da = backend.quantized_mm(dy, w, offsets, None, True)
    right = products.by_group(dy, exact.mT, None, counts)
    assert_rounded(da, right, dtype, f"the transposed product in {format}")


def check_mlp(backend: Backend, format: str, case: experts.Case, dtype: torch.dtype) -> None:
    pre_dim = case.hidden_dim * (2 if oracle.is_gated(case.activation) else 1)
    w_in, exact_in = drawn((case.experts, pre_dim, case.model_dim), format)
    w_out, exact_out = drawn((case.experts, case.output_dim, case.hidden_dim), format)
    ids, (x, weights, _, _, *biases), *_ = experts.solved(case, dtype)
    plan = backend.sort(ids, case.experts, ids.numel())
    y = backend.quantized_mlp(x, weights, plan, w_in, w_out, biases[0], biases[1], case.activation)
    exact = exact_in, exact_out, *(None if bias is None else bias.double() for bias in biases)
    right = oracle.expert_mlp(x.double(), ids, weights.double(), exact, case.activation)
    assert_rounded(y, right, dtype, f"y in {format} and {case}")


def _offsets(counts: Sequence[int]) -> Tensor:
    return F.pad(torch.tensor(counts).cumsum(0), (1, 0))


def quantized_products(backend: Backend, dtype: torch.dtype) -> None:
    """Few rows and many, in widths that neither a block nor a word divides."""
    for format in ("int8", "fp8", "int4"):
        check_products(backend, format, [3, 0, 18], 165, 21, dtype)


def quantized_experts(backend: Backend, dtype: torch.dtype) -> None:
    check_mlp(backend, "mxfp4", experts.Case(3, 64, 40, 24, 2, 2, experts.INTERLEAVED), dtype)
    check_mlp(backend, "nf4", experts.Case(20, 37, 21, 19, 2, 2, "gelu", bias=False), dtype)


def every_code_exactly(backend: Backend) -> None:
    for format, values in VALUES.items():
        codes = torch.tensor([code for code, value in enumerate(values) if value == value])
        scales = torch.ones(1, len(codes), 1, dtype=FORMATS[format].scale_dtype)
        w = Quantized(codes.int().view(1, -1, 1), scales, format, FORMATS[format].block, 1)
        for rows in (1, 7):
            y = backend.quantized_mm(torch.ones(rows, 1), w, _offsets([rows]))
            right = torch.tensor(values, dtype=torch.float32)[codes].expand(rows, -1)
            oracle.assert_equal(y, right, f"values of {format}")


def other_blocks_and_no_rows(backend: Backend) -> None:
    check_products(backend, "fp8", [1, 8], 100, 9, torch.float32, block=32)
    check_products(backend, "int8", [0, 0], 5, 3, torch.float32)
    check_mlp(backend, "int4", experts.Case(0, 5, 3, 2, 2), torch.float32)


IN_EACH_DTYPE = (quantized_products, quantized_experts)
ONCE = (every_code_exactly, other_blocks_and_no_rows)
