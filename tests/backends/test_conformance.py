"""Holds every backend to a per-token fp64 loop."""

import functools
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moe_backends import MLPParameters
from tests import oracle
from tests.oracle import assert_near

# Of the largest value. bf16 and fp16 get four of their rounding steps: two of them in each product.
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2**-6, torch.float64: 1e-13, torch.float16: 2**-9}
KERNEL_DTYPES = [torch.float32, torch.bfloat16]
ACTIVATIONS = [*oracle.PLAIN, *oracle.GATED]
NAMES = ["x", "weights", *MLPParameters._fields]


class Case(NamedTuple):
    tokens: int = 29
    model_dim: int = 37
    hidden_dim: int = 21
    output_dim: int = 70
    experts: int = 5
    k: int = 2
    activation: str = "swiglu"
    bias: bool = True
    transposed: bool = False
    scale: float = 1.0


@functools.cache
def solved(case, dtype):
    """Inputs with dead ids, repeated ids and an idle last expert, and the loop's results."""
    generator = torch.Generator().manual_seed(1)

    def draw(*shape, scale=1.0, dtype=dtype):
        return (torch.randn(shape, generator=generator) * scale).to(dtype)

    pre_dim = case.hidden_dim * (2 if case.activation in oracle.GATED else 1)
    ids = torch.randint(-1, max(case.experts - 1, 1), (case.tokens, case.k), generator=generator)
    w_in = draw(case.experts, pre_dim, case.model_dim, scale=case.scale * case.model_dim**-0.5)
    w_out = draw(case.experts, case.output_dim, case.hidden_dim, scale=case.hidden_dim**-0.5)
    inputs = [
        draw(case.tokens, case.model_dim),
        draw(case.tokens, case.k, dtype=torch.promote_types(dtype, torch.float32)),
        *(w.mT.contiguous().mT if case.transposed else w for w in (w_in, w_out)),
        draw(case.experts, pre_dim) if case.bias else None,
        draw(case.experts, case.output_dim) if case.bias else None,
    ]
    dy = draw(case.tokens, case.output_dim)
    exact = [None if t is None else t.double().clone().requires_grad_() for t in inputs]
    y = oracle.expert_mlp(exact[0], ids, exact[1], exact[2:], case.activation)
    y.backward(dy.double())
    return ids, inputs, dy, [y.detach(), *(None if t is None else t.grad for t in exact)]


def run(backend, case, dtype, wanted=(True,) * 6):
    ids, (x, weights, *parameters), dy, _ = solved(case, dtype)
    plan = backend.sort(ids, case.experts, ids.numel())
    arguments = (x, weights, plan, MLPParameters(*parameters), case.activation)
    y, saved = backend.expert_mlp(*arguments)
    unsaved_y, nothing = backend.expert_mlp(*arguments, save=False)
    assert torch.equal(unsaved_y, y)
    assert nothing.numel() == 0
    return [y, *backend.expert_mlp_backward(dy, saved, *arguments, wanted)]


def check(backend, case, dtype):
    expected = solved(case, dtype)[-1]
    for name, actual, exact in zip(["y", *NAMES], run(backend, case, dtype), expected, strict=True):
        if exact is None:
            assert actual is None
        else:
            assert_near(actual, exact, TOLERANCE[dtype], name)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(backend, activation, dtype):
    check(backend, Case(activation=activation), dtype)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_far_from_zero(backend, activation):
    check(backend, Case(activation=activation, scale=8.0), torch.float32)
    check(backend, Case(activation=activation, scale=40.0), torch.float32)


SIZES = {
    "no tokens": Case(tokens=0),
    "all sizes 1": Case(3, 1, 1, 1, 1, 1, "silu"),
    "no biases": Case(bias=False),
    "whole tiles": Case(24, 64, 128, 64),
    "transposed weights": Case(transposed=True),
    "several blocks of depth": Case(9, 1101, 1061, 67, 3, activation="gelu"),
    "several blocks of columns": Case(9, 500, 290, 401, 2, transposed=True),
    "more rows than a block": Case(1500, 19, 100, 18, 2, 3),
    "several waves": Case(300, 10, 700, 9, 7),
    "more experts than tokens": Case(5, experts=40),
}


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize("case", SIZES.values(), ids=SIZES)
def test_awkward_sizes(backend, case, dtype):
    check(backend, case, dtype)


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
    check(backend, case, torch.float32)


@pytest.mark.parametrize("only", range(6), ids=NAMES)
def test_only_wanted_gradients_are_computed(backend, only):
    everything = run(backend, Case(), torch.float32)[1:]
    grads = run(backend, Case(), torch.float32, [i == only for i in range(6)])[1:]
    assert torch.equal(grads.pop(only), everything[only])
    assert grads == [None] * 5


def test_idle_experts_get_exact_zeros(backend):
    for grad in run(backend, Case(), torch.float32)[3:]:
        assert not grad[-1].any()
        assert grad[0].any()


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
def test_same_bits_every_time(backend, dtype):
    first = run(backend, SIZES["several waves"], dtype)
    if backend.name != "reference":
        torch.set_num_threads(6)  # The C++ kernels do not even depend on the thread count.
    assert all(map(torch.equal, first, run(backend, SIZES["several waves"], dtype)))


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_stays_in_its_token(backend, activation, dtype):
    ids, (x, weights, *parameters), _, expected = solved(Case(activation=activation), dtype)
    bad = int(ids.amax(1).argmax())
    x = x.index_put((torch.tensor(bad), torch.tensor(0)), x.new_tensor(torch.nan))
    plan = backend.sort(ids, 5, ids.numel())
    y, _ = backend.expert_mlp(x, weights, plan, MLPParameters(*parameters), activation)
    others = torch.arange(len(x)) != bad
    assert y[bad].isnan().all()
    assert_near(y[others], expected[0][others], TOLERANCE[dtype])


def test_strided_inputs(backend):
    ids, inputs, dy, expected = solved(Case(), torch.float32)
    x, weights, *parameters, dy, ids = (torch.stack([t, t], -1)[..., 0] for t in (*inputs, dy, ids))
    arguments = (
        x,
        weights,
        backend.sort(ids, 5, ids.numel()),
        MLPParameters(*parameters),
        "swiglu",
    )
    y, saved = backend.expert_mlp(*arguments)
    grads = backend.expert_mlp_backward(dy, saved, *arguments, [True] * 6)
    for actual, exact in zip([y, *grads], expected, strict=True):
        assert_near(actual, exact, TOLERANCE[torch.float32])


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize(
    ("counts", "depth", "width"),
    [([3, 0, 17, 1], 33, 70), ([0, 0], 5, 3), ([0, 1200, 7], 18, 5), ([6000], 1030, 150)],
)
def test_grouped_products(backend, counts, depth, width, dtype):
    spare = 2
    a, dy = (torch.randn(sum(counts) + spare, n).to(dtype) for n in (depth, width))
    w, bias = torch.randn(len(counts), width, depth).to(dtype), torch.randn(len(counts), width)
    offsets, bias = torch.tensor([0, *counts]).cumsum(0), bias.to(dtype)
    parts, dy_parts = (t.double().split([*counts, spare]) for t in (a, dy))
    y = [parts[g] @ w[g].double().T + bias[g] for g in range(len(counts))]
    dw = [dy_parts[g].T @ parts[g] for g in range(len(counts))]
    y = torch.cat([*y, torch.zeros(spare, width)])
    assert_near(backend.grouped_mm(a, w, offsets, bias), y, TOLERANCE[dtype])
    assert_near(backend.grouped_weight_grad(a, dy, offsets), torch.stack(dw), TOLERANCE[dtype])


@given(st.integers(0, 9), st.integers(1, 70), st.integers(0, 99))
def test_top_k_breaks_ties_by_index(backend, tokens, experts, seed):
    torch.manual_seed(seed)
    values = torch.tensor([-torch.inf, -2.0, -1.0, -0.0, 0.0, 1e-40, 3.0, torch.inf])
    scores, k = values[torch.randint(8, (tokens, experts))], 1 + seed % experts
    assert torch.equal(backend.top_k(scores, k), oracle.top_k(scores, k))


def test_top_k_of_nan_is_in_range(backend):
    scores = torch.tensor([[torch.nan] * 3, [1.0, -torch.nan, torch.inf]])
    assert backend.top_k(scores, 3).tolist() == [[0, 1, 2], [1, 2, 0]]


@given(st.integers(0, 20), st.integers(1, 4), st.integers(1, 6), st.booleans(), st.booleans())
def test_sort_gather_combine(backend, tokens, k, groups, tight, bf16):
    dtype = KERNEL_DTYPES[bf16]
    torch.manual_seed(tokens)
    ids = torch.randint(-1, groups, (tokens, k))
    live = sorted((e, i) for i, e in enumerate(ids.flatten().tolist()) if e >= 0)
    plan = backend.sort(ids, groups, len(live) if tight else ids.numel())
    assert plan.order[: len(live)].tolist() == [i for _, i in live]
    assert plan.offsets.tolist() == [sum(e < g for e, _ in live) for g in range(groups + 1)]

    x, weights = torch.randn(tokens, 19).to(dtype), torch.rand(tokens, k)
    rows = backend.gather(x, plan)
    assert torch.equal(rows[: len(live)], x[[i // k for _, i in live]])
    assert not rows[len(live) :].any()

    rows[len(live) :], weights[ids < 0] = torch.nan, torch.nan
    total = weights.nan_to_num().sum(1, keepdim=True)
    assert_near(backend.combine(rows, plan, weights), x.double() * total, TOLERANCE[dtype])
    assert_near(backend.combine(rows, plan), x.double() * (ids >= 0).sum(1, True), TOLERANCE[dtype])


@pytest.mark.parametrize("n", [0, 1, 7, 8, 9, 1001])
def test_sign_packing(backend, n):
    x = torch.tensor([0.0, -0.0, torch.nan, -torch.inf, torch.inf, -1.0, 2.0])[
        torch.randint(7, (n,))
    ]
    bits = backend.pack_signs(x)
    assert np.array_equal(bits.numpy(), np.packbits(x.numpy() >= 0))
    assert torch.equal(backend.unpack_signs(bits, n), torch.where(x >= 0, 1.0, -1.0))
