"""The CPU's backends in the conformance suite, and on sizes that are awkward for their kernels."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moe_backends
from moe_backends import Backend, GateRule, conformance
from moe_backends.conformance import dispatch, gating, oracle, packing, products
from moe_backends.conformance.experts import ACTIVATIONS, Case, check_case, results, solved

KERNEL_DTYPES = [torch.float32, torch.bfloat16]


def failures(backend, dtypes):
    return {name: why for name, why in conformance.run(backend, "cpu", dtypes) if why}


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
def test_suite(backend, dtype):
    assert failures(backend, [dtype]) == {}


@pytest.mark.parametrize("name", ["reference", "auto"])
def test_suite_in_the_other_dtypes(name):
    assert failures(moe_backends.select("cpu", name), [torch.float16, torch.float64]) == {}


def test_the_bits_that_the_suite_asks_of_every_packer_are_numpy_s():
    for n in packing._LENGTHS:
        for x in packing._awkward(n, torch.float32):
            assert np.array_equal(packing._packed(x), np.packbits(x.numpy() >= 0))


class Faulty(Backend):
    def gather(self, x, plan):
        rows = x.new_empty(len(plan.order), x.shape[1]).copy_(super().gather(x, plan))
        if rows.numel():
            rows.as_strided([rows.numel() + 1], [1])[-1] = 0
        return rows

    def top_k(self, scores, k):
        return scores.shape[1] - 1 - super().top_k(scores.flip(1), k)

    def glu(self, pre, *rest):
        return super().glu(pre.mul_(2) / 2, *rest)

    def grouped_mm_fp8(self, a, w, offsets, bias=None):
        return self.grouped_mm(a, w, offsets, bias)

    def unpack_signs(self, bits, n):
        signs = bits.new_empty(n, dtype=torch.float32)
        signs[1:] = super().unpack_signs(bits, n)[1:]
        return signs


def test_the_suite_finds_faults():
    found = failures(Faulty(), [torch.bfloat16])
    for check, message in {
        "dispatch.gather_and_combine": "gather wrote outside a tensor",
        "gating.top_k_breaks_ties_by_index": "wrong top",
        "products.gated_units": "glu changed an input",
        "products.fp8_products": "exceeds",
        "packing.signs": "wrong signs of 1",
    }.items():
        assert message in found[f"{check}[bfloat16]"]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_far_from_zero(backend, activation):
    for scale in (1.0, 8.0, 40.0):
        check_case(backend, Case(activation=activation, scale=scale), torch.float32)


SIZES = {
    "no tokens": Case(tokens=0),
    "all sizes 1": Case(3, 1, 1, 1, 1, 1, "silu"),
    "whole tiles": Case(24, 64, 128, 64),
    "several blocks of depth": Case(9, 1101, 1061, 67, 3, activation="gelu"),
    "several blocks of columns": Case(9, 500, 290, 401, 2, transposed=True),
    "more rows than a block": Case(1500, 19, 100, 18, 2, 3),
    "several waves": Case(300, 10, 700, 9, 7),
    "more experts than tokens": Case(5, experts=40),
    "streamed rows": Case(6, 131, 77, 69, 2, 2, transposed=True),
}


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize("case", SIZES.values(), ids=SIZES)
def test_awkward_sizes(backend, case, dtype):
    check_case(backend, case, dtype)


widths = st.integers(8, 140)


@given(
    st.builds(
        Case,
        st.integers(0, 40),
        *(widths, widths, widths),
        *(st.integers(1, 9), st.integers(1, 4), st.sampled_from(ACTIVATIONS)),
        *(st.booleans(), st.booleans(), st.just(1.0)),
    )
)
def test_any_size(backend, case):
    check_case(backend, case, torch.float32)


@pytest.mark.parametrize("only", range(6))
def test_only_wanted_gradients_are_computed(backend, only):
    problem = solved(Case(), torch.float32)
    everything = results(backend, Case(), problem)[1:]
    grads = results(backend, Case(), problem, [i == only for i in range(6)])[1:]
    assert torch.equal(grads.pop(only), everything[only])
    assert grads == [None] * 5


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
def test_same_bits_every_time(backend, dtype):
    case = SIZES["several waves"]
    first = results(backend, case, solved(case, dtype))
    if backend.name != "reference":
        torch.set_num_threads(6)  # The C++ kernels do not even depend on the thread count.
    assert all(map(torch.equal, first, results(backend, case, solved(case, dtype))))


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize(("counts", "depth", "width"), [([0, 1200, 7], 18, 5), ([6000], 1030, 150)])
def test_long_grouped_products(backend, counts, depth, width, dtype):
    products.check_products(backend, counts, depth, width, dtype)


def test_a_streamed_row_wider_than_the_workspace(backend):
    a, w = torch.randn(2, 3), torch.randn(1, 3, 180_001)
    product = backend.grouped_mm(a, w.mT, torch.tensor([0, 2]))
    torch.testing.assert_close(product, (a.double() @ w[0].double()).float())


@given(st.integers(0, 9), st.integers(1, 70), st.integers(0, 99))
def test_top_k_of_any_size(backend, tokens, experts, seed):
    torch.manual_seed(seed)
    values = torch.tensor([-torch.inf, -2.0, -1.0, -0.0, 0.0, 1e-40, 3.0, torch.inf])
    scores, k = values[torch.randint(8, (tokens, experts))], 1 + seed % experts
    assert torch.equal(backend.top_k(scores, k), oracle.top_k(scores, k))


@given(st.integers(0, 40), st.integers(3, 70), st.integers(2, 3), st.booleans(), st.booleans())
def test_gate_of_any_size(backend, tokens, experts, k, sigmoid, normalize):
    torch.manual_seed(tokens)
    logits, mask = torch.randint(-8, 8, (tokens, experts)) / 4, torch.rand(tokens) < 0.8
    gating.check_gate(backend, logits, mask, None, GateRule(k, sigmoid, normalize))


@given(st.integers(0, 20), st.integers(1, 4), st.integers(1, 6), st.booleans(), st.booleans())
def test_sort_gather_combine(backend, tokens, k, groups, tight, bf16):
    torch.manual_seed(tokens)
    ids = torch.randint(-1, groups, (tokens, k))
    plan = dispatch.check_sort(backend, ids, groups, tight)
    dispatch.check_moves(backend, ids, plan, 19, KERNEL_DTYPES[bf16])
