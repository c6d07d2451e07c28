"""Every backend's sign packing and fp8 casts, against numpy."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

LENGTHS = [0, 1, 7, 8, 9, 31, 64, 129, 20_011]
SPECIAL = [0.0, -0.0, math.nan, -math.nan, math.inf, -math.inf, 1e-45, -1e-45, -1.0]


def packed(x):
    return torch.from_numpy(np.packbits(x.numpy() >= 0))


def signs(x):
    return torch.from_numpy(np.where(x.numpy() >= 0, 1, -1)).float()


def test_signs_are_those_of_numpy(backend):
    for n in LENGTHS:
        special = torch.tensor(SPECIAL)[torch.randint(len(SPECIAL), (n,))]
        for x in (special, torch.randn(2 * n)[::2], torch.randn(n + 1)[1:]):
            assert torch.equal(backend.pack_signs(x), packed(x))
            assert torch.equal(backend.compress_signs(x, torch.zeros(n))[0], packed(x))
            assert torch.equal(backend.unpack_signs(packed(x), n), signs(x))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_signs_of_other_dtypes(backend, dtype):
    x = torch.tensor([*SPECIAL, -1e-300], dtype=dtype)
    assert torch.equal(backend.pack_signs(x), packed(x.double()))


def test_error_feedback(backend):
    for n in LENGTHS:
        x, guarded = torch.randn(n), torch.randn(n + 2)
        error, before, total = guarded[1:-1], guarded.clone(), x + guarded[1:-1]
        bits, scale = backend.compress_signs(x, error)
        assert torch.equal(bits, packed(total))
        assert_close(scale, (total.double().norm() / math.sqrt(max(n, 1))).float())
        assert torch.equal(guarded, before)
        backend.feed_back(x, error, scale)
        before[1:-1] = total - scale * signs(total)
        assert torch.equal(guarded, before)


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_an_overflow_shows_in_the_scale_and_is_not_fed_back(backend, bad):
    x, error = torch.randn(77), torch.ones(77)
    x[76] = bad
    scale = backend.compress_signs(x, error)[1]
    assert not scale.isfinite()
    backend.feed_back(x, error, scale)
    assert torch.equal(error, torch.ones(77))


@pytest.mark.parametrize(
    ("rows", "chunks", "width", "n"),
    [(1, 1, 0, 0), (3, 1, 1, 7), (1, 4, 3, 49), (2, 3, 5, 120), (1, 3, 1, 1), (2, 2, 1300, 20_011)],
)
def test_expansion(backend, rows, chunks, width, n):
    bits = torch.randint(256, (rows, chunks, width + 4), dtype=torch.uint8)[..., 4:]
    scales, guarded = torch.rand(rows, chunks), torch.full((n + 2,), 9.0)
    backend.expand_signs(bits, scales, guarded[1:-1])
    terms = (np.unpackbits(bits.numpy(), axis=2) * np.float32(2) - 1) * scales.numpy()[..., None]
    assert guarded.tolist() == [9, *sum(terms).flatten()[:n].tolist(), 9]


def fp8_values():
    """The 127 finite magnitudes of e4m3, by code."""
    exponent, fraction = np.divmod(np.arange(127), 8)
    return np.where(exponent, (1 + fraction / 8) * 2.0 ** (exponent - 7), fraction / 8 * 2.0**-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_fp8_is_the_nearest_value_at_each_rows_scale(backend, dtype):
    for shape in [(0, 3), (1, 1), (5, 37), (3, 300)]:
        x = (torch.randn(shape) * 10 ** torch.empty(shape).uniform_(-6, 2)).to(dtype)
        codes, scales = backend.quantize_rows(x)
        assert_close(scales, (x.abs().amax(1).float() / 448), atol=0, rtol=1e-6)
        scaled = (x.float() / scales[:, None]).numpy()
        decoded = fp8_values()[codes.numpy() & 127] * np.where(codes.numpy() & 128, -1, 1)
        nearest = abs(abs(scaled)[..., None] - fp8_values()).min(-1)
        assert (abs(decoded - scaled) <= nearest + 1e-6 * abs(scaled)).all()
        expected = (torch.from_numpy(decoded).float() * scales[:, None]).to(dtype)
        assert torch.equal(backend.dequantize_rows(codes, scales, dtype), expected)


def test_fp8_keeps_zeros_and_overflows(backend):
    x = torch.tensor([[0, 0, 0], [1, math.inf, 2], [1, 2, math.nan], [448, 17, -19]])
    back = backend.dequantize_rows(*backend.quantize_rows(x), torch.float32)
    assert back[[0, 3]].tolist() == [[0, 0, 0], [448, 16, -20]]  # Ties go to the even code.
    assert not back[1:3].isfinite().any()


def test_bad_arguments(backend):
    ones, bits = torch.ones, torch.ones(1, 1, 1, dtype=torch.uint8)
    calls = {
        "bits has shape .1.": lambda: backend.unpack_signs(bits[0, 0], 9),
        "n is -1": lambda: backend.unpack_signs(bits[0, 0, :0], -1),
        "x has shape": lambda: backend.compress_signs(ones(3), ones(4)),
        "x has dtype": lambda: backend.compress_signs(ones(3).half(), ones(3)),
        "error has stride 2": lambda: backend.feed_back(ones(2), ones(4)[::2], ones(())),
        "scale has shape": lambda: backend.feed_back(ones(2), ones(2), ones(0)),
        "a row of 9 bits": lambda: backend.expand_signs(bits, ones(1, 1), ones(9)),
        "scales has shape .1, 2.": lambda: backend.expand_signs(bits, ones(1, 2), ones(8)),
        "x is torch.uint8": lambda: backend.quantize_rows(bits[0]),
        "scales has shape .2.": lambda: backend.dequantize_rows(bits[0], ones(2), torch.float32),
    }
    for message, call in calls.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
