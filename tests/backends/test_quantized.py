"""Rounding weights to codes, and the kernels that read them, at the edges of their blocks."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moe_backends import Plan
from moe_backends.conformance.experts import Case
from moe_backends.conformance.guards import Guarded
from moe_backends.conformance.quantized import VALUES, check_mlp, check_products, drawn
from moe_backends.quantized import FORMATS, dequantize, quantize

KINDS = ["int8", "fp8", "mxfp4"]  # One format of each decoder.
DTYPES = [torch.float32, torch.bfloat16]


@pytest.mark.parametrize("format", FORMATS)
def test_dequantize_gives_each_code_s_value_times_its_scale(format):
    w, exact = drawn((2, 3, 301), format)
    assert torch.equal(dequantize(w, torch.float64), exact)


@pytest.mark.parametrize("format", FORMATS)
def test_each_weight_gets_the_nearest_code(format):
    w = torch.randn(2, 9, 141) * torch.logspace(-20, 20, 9)[:, None]
    w[0, 0] = 0
    stack = quantize(w.mT.contiguous().mT, format)
    scales = stack.scales[..., torch.arange(141) // stack.block].double()
    choices = torch.tensor(VALUES[format]).nan_to_num() * scales[..., None]
    least = (choices - w[..., None]).abs().amin(-1)
    error = (dequantize(stack, torch.float64) - w).abs()
    assert (error <= least + 1e-6 * w.abs()).all()
    # A uniform rounding of a normal distribution, whose block reaches 2 to 3 deviations.
    bound = {"int8": 0.008, "fp8": 0.03, "int4": 0.1, "mxfp4": 0.13, "nf4": 0.1}[format]
    assert (error.norm(dim=2) / w.double().norm(dim=2)).nanmean() < bound


def test_nf4_has_the_quantiles_of_the_normal_distribution_in_bf16():
    halves = (torch.linspace(0.9677083, 0.5, n + 1).double()[:-1] for n in (7, 8))
    below, above = map(torch.special.ndtri, halves)
    levels = torch.cat([-below, torch.zeros(1), above.flip(0)]) / above[0]
    assert levels.bfloat16().tolist() == list(FORMATS["nf4"].levels)


@pytest.mark.parametrize("threads", [2], indirect=True, ids=["2-threads"])
class TestKernels:
    @given(
        st.sampled_from(KINDS),
        st.lists(st.integers(0, 9), min_size=1, max_size=3),
        st.builds(int.__add__, st.sampled_from(range(16, 400, 16)), st.integers(-3, 1)),
        st.integers(8, 140),
        st.sampled_from(DTYPES),
    )
    def test_any_size(self, backend, format, counts, depth, width, dtype):
        torch.manual_seed(0)
        check_products(Guarded(backend, torch.device("cpu")), format, counts, depth, width, dtype)

    @pytest.mark.slow
    @pytest.mark.parametrize("format", KINDS)
    def test_several_panels_and_waves(self, backend, format):
        check_products(backend, format, [2, 9], 1100, 530, torch.bfloat16)
        check_mlp(backend, format, Case(200, 10, 700, 9, 7), torch.float32)

    @pytest.mark.parametrize("backend", ["cpu-portable", "cpu"], indirect=True)
    def test_the_same_bits_on_any_number_of_threads(self, backend):
        (w, _), offsets, found = drawn((3, 200, 330), "int4"), torch.tensor([0, 5, 5, 30]), []
        a, dy = torch.randn(30, 330), torch.randn(30, 200)
        for threads in (1, 6):
            torch.set_num_threads(threads)
            found += [backend.quantized_mm(a, w, offsets)]
            found += [backend.quantized_mm(dy, w, offsets, None, True)]
        assert all(map(torch.equal, found[:2], found[2:]))

    def test_bad_arguments(self, backend):
        w, x, offsets = quantize(torch.ones(2, 40, 40), "int4"), torch.ones(2, 40), torch.arange(3)
        plan, weights = Plan(torch.arange(2), offsets, 2, 1), torch.ones(2, 1)
        for change, message in [
            ({"format": "int3"}, "format is 'int3'"),
            ({"format": "int8"}, "not 40 columns"),
            ({"block": 64}, "block is 64"),
            ({"columns": 39}, "has shape"),
            ({"codes": w.codes[..., 1:]}, "not 40 columns"),
            ({"codes": w.codes.short()}, "codes has dtype"),
            ({"scales": w.scales[:, 1:]}, "scales has"),
            ({"scales": w.scales.float()}, "scales has"),
        ]:
            bad = w._replace(**change)
            with pytest.raises((ValueError, TypeError), match=message):
                backend.quantized_mm(x, bad, offsets)
            for stacks in ((bad, w), (w, bad)):
                with pytest.raises((ValueError, TypeError), match=message):
                    backend.quantized_mlp(x, weights, plan, *stacks, None, None, "relu")
        with pytest.raises(ValueError, match="offsets holds 4"):
            backend.quantized_mm(x, w, 2 * offsets)
        stray = plan._replace(order=offsets[1:])
        with pytest.raises(ValueError, match="order holds 2"):
            backend.quantized_mlp(x, weights, stray, w, w, None, None, "relu")
