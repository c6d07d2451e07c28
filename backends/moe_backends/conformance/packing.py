"""Checks of sign packing, error feedback and the fp8 casts."""

import math

import torch
from torch import Tensor

from moe_backends.conformance import oracle
from moe_backends.conformance.oracle import assert_equal, assert_near, require
from moe_backends.interface import Backend

_LENGTHS = [0, 1, 7, 8, 9, 31, 64, 129, 20_011]
_SPECIAL = [0.0, -0.0, math.nan, -math.nan, math.inf, -math.inf, 1e-45, -1e-45, -1e-300, -1.0]


def _packed(x: Tensor) -> Tensor:
    text = "".join("01"[value >= 0] for value in x.tolist())
    values = [int(text[i : i + 8].ljust(8, "0"), 2) for i in range(0, len(text), 8)]
    return torch.tensor(values, dtype=torch.uint8)


def _signs(x: Tensor) -> Tensor:
    return torch.tensor([1.0 if value >= 0 else -1.0 for value in x.tolist()])


def _awkward(n: int, dtype: torch.dtype) -> list[Tensor]:
    special = torch.tensor(_SPECIAL, dtype=dtype)[torch.randint(len(_SPECIAL), (n,))]
    return [special, torch.randn(2 * n, dtype=dtype)[::2], torch.randn(n + 1, dtype=dtype)[1:]]


def signs(backend: Backend, dtype: torch.dtype) -> None:
    for n in _LENGTHS:
        for x in _awkward(n, dtype):
            assert_equal(backend.pack_signs(x), _packed(x), f"bits of {n}")
        assert_equal(backend.unpack_signs(_packed(x), n), _signs(x), f"signs of {n}")


def error_feedback(backend: Backend) -> None:
    for n in _LENGTHS:
        special, x, error = _awkward(n, torch.float32)
        assert_equal(backend.compress_signs(special, torch.zeros(n))[0], _packed(special), "bits")
        total, (bits, scale) = x + error, backend.compress_signs(x, error)
        assert_equal(bits, _packed(total), f"bits of {n}")
        assert_near(scale, total.double().norm() / math.sqrt(max(n, 1)), 1.3e-6, "scale")
        backend.feed_back(x, error, scale)
        assert_equal(error, total - scale * _signs(total), f"error of {n}")


def an_overflow_shows_in_the_scale_and_is_not_fed_back(backend: Backend) -> None:
    for bad in (math.inf, -math.inf, math.nan):
        x, error = torch.randn(77), torch.ones(77)
        x[76] = bad
        scale = backend.compress_signs(x, error)[1]
        require(not scale.isfinite(), f"the scale of {bad} is finite")
        backend.feed_back(x, error, scale)
        assert_equal(error, torch.ones(77), "error")


def expansion(backend: Backend) -> None:
    shapes = [(1, 1, 0, 0), (3, 1, 1, 7), (1, 4, 3, 49), (2, 3, 5, 120), (1, 3, 1, 1)]
    for rows, chunks, width, n in [*shapes, (2, 2, 1300, 20_011)]:
        bits = torch.randint(256, (rows, chunks, width + 4), dtype=torch.uint8)[..., 4:]
        scales, out = torch.rand(rows, chunks), torch.empty(n)
        backend.expand_signs(bits, scales, out)
        ones = torch.stack([bits // 2**place % 2 for place in range(7, -1, -1)], -1).flatten(2)
        first, *rest = (2.0 * ones - 1) * scales[..., None]
        assert_equal(out, sum(rest, first).flatten()[:n], f"sum of {n}")


def fp8_is_the_nearest_value_at_each_rows_scale(backend: Backend, dtype: torch.dtype) -> None:
    for shape in [(0, 3), (1, 1), (18, 37), (3, 300)]:
        x = (torch.randn(shape) * 10 ** torch.empty(shape).uniform_(-6, 2)).to(dtype)
        codes, scales = backend.quantize_rows(x)
        right = (x.abs().amax(1).float() / 448).clamp(min=2**-126)
        require(scales.allclose(right, rtol=1e-6, atol=0), "wrong scales")
        scaled = (x.float() / scales[:, None]).double()
        decoded = torch.tensor(oracle.FP8_VALUES)[codes.long() % 128] * (1 - 2.0 * (codes // 128))
        least = (oracle.nearest_fp8(scaled) - scaled).abs()
        require(((decoded - scaled).abs() <= least + 1e-6 * scaled.abs()).all(), "wrong codes")
        expected = (decoded * scales[:, None]).to(dtype)
        assert_equal(backend.dequantize_rows(codes, scales, dtype), expected, "values")


def fp8_keeps_zeros_and_overflows(backend: Backend) -> None:
    x = torch.tensor([[0, 0, 0], [1, math.inf, 2], [1, 2, math.nan], [448, 17, -19]])
    codes, scales = backend.quantize_rows(x)
    back = backend.dequantize_rows(codes, scales, torch.float32)
    require(back[[0, 3]].tolist() == [[0, 0, 0], [448, 16, -20]], "ties do not go to the even code")
    require(not back[1:3].isfinite().any(), "an overflow is lost")


IN_EACH_DTYPE = (signs, fp8_is_the_nearest_value_at_each_rows_scale)
ONCE = (
    error_feedback,
    an_overflow_shows_in_the_scale_and_is_not_fed_back,
    expansion,
    fp8_keeps_zeros_and_overflows,
)
