"""The public operators, and the `torch.library` operators under them and the layer."""

from pathlib import Path

import pytest
import torch
from torch.autograd import gradcheck

from moe_integrations import MoE, add_aux_loss, ops
from tests import oracle
from tests.models import DIM, HIDDEN, assert_same, layer_with, tokens
from tests.operators import Operators
from tests.oracle import assert_near

COUNTS = torch.tensor([2, 0, 3])


def leaf(*shape, scale=1.0):
    return (scale * torch.randn(shape, dtype=torch.float64)).requires_grad_()


@pytest.mark.parametrize(("bias", "scale_bias"), [(False, False), (True, False), (True, True)])
def test_grouped_linear(bias, scale_bias):
    linear = ops.GroupedLinear(3, 4, 2, bias=bias, scale_bias=scale_bias)
    rows, scales = leaf(5, 4), [leaf(5)] * scale_bias
    parameters = {"weight": leaf(3, 2, 4)} | ({"bias": leaf(3, 2)} if bias else {})

    def call(rows, *rest):
        named = dict(zip(parameters, rest, strict=False))
        return torch.func.functional_call(linear, named, (rows, COUNTS, *rest[len(named) :]))

    group = [0, 0, 2, 2, 2]
    expected = torch.einsum("noi,ni->no", parameters["weight"][group], rows)
    if bias:
        expected = expected + parameters["bias"][group] * (scales[0][:, None] if scales else 1)
    assert_same(call(rows, *parameters.values(), *scales), expected)
    assert gradcheck(call, (rows, *parameters.values(), *scales))


@pytest.mark.parametrize(
    ("size", "a", "b"),
    [
        (None, [0, 1, 2, 3], [4, 5, 6, 7]),
        (1, [0, 2, 4, 6], [1, 3, 5, 7]),
        (2, [0, 1, 4, 5], [2, 3, 6, 7]),
    ],
)
def test_gated_units_and_interleaving(size, a, b):
    x, scales = leaf(2, 3, 8, scale=6), leaf(2, 3)
    a, b, options = x[..., a], x[..., b], {"glu_interleave_size": size}
    narrow = a.clamp(max=2) * torch.sigmoid(3 * a.clamp(max=2)) * (b.clamp(-2, 2) + 0.5)
    for unit, inputs, expected in [
        (ops.SwiGLU(**options), (x,), oracle.GATED["swiglu"](a, b)),
        (
            ops.ScaledSwiGLU(**options),
            (x, scales),
            oracle.GATED["swiglu"](a, b) * scales[..., None],
        ),
        (ops.ClampedSwiGLU(**options), (x,), oracle.GATED["clamped_swiglu"](a, b)),
        (ops.ClampedSwiGLU(limit=2, alpha=3, glu_linear_offset=0.5, **options), (x,), narrow),
    ]:
        assert_same(unit(*inputs), expected)
        assert gradcheck(unit, inputs)
        assert unit(*(t[:0] for t in inputs)).shape == (0, 3, 4)


def test_scaled_swiglu_saves_only_its_inputs():
    x, scales = leaf(3, 8), leaf(3)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.data_ptr()), lambda _: None
    ):
        ops.ScaledSwiGLU()(x, scales)
    assert saved == [x.data_ptr(), scales.data_ptr()]


def test_dispatch_and_combine():
    ids = torch.tensor([[2, 0], [-1, 2], [0, -1]])
    rows, counts, plan = ops.dispatch(x := leaf(3, 2), ids, 3)
    assert (counts.tolist(), rows.tolist()) == ([2, 0, 2], x[[0, 2, 0, 1]].tolist())
    assert gradcheck(lambda x: ops.dispatch(x, ids, 3)[0], x)
    assert gradcheck(
        lambda rows, weights: ops.combine(rows, plan, weights), (leaf(4, 2), leaf(3, 2))
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-13), (torch.float32, 1e-5)])
def test_the_three_in_a_row_are_the_layer_s_experts(dtype, tolerance):
    layer, x = (
        layer_with("built-in", balance_weight=0).to(dtype),
        tokens(9, 0).to(dtype).requires_grad_(),
    )
    up, down = (
        ops.GroupedLinear(4, DIM, 2 * HIDDEN),
        ops.GroupedLinear(4, HIDDEN, DIM, scale_bias=True),
    )
    up.weight, down.weight, up.bias, down.bias = layer.experts.parameters()

    ids, weights = ops.route((x @ layer.router.weight.T).softmax(1), 2, normalize=True)
    rows, counts, plan = ops.dispatch(x, ids, 4)
    scales = weights.flatten()[plan.order]
    y = ops.combine(down(ops.ScaledSwiGLU()(up(rows, counts), scales), counts, scales), plan)
    results = [
        (y, *torch.autograd.grad(y.square().sum(), (x, *layer.parameters()))) for y in (y, layer(x))
    ]
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_opcheck(dtype):
    """On the very arguments that real calls pass."""
    x = torch.randn(5, 4, dtype=dtype, requires_grad=True)
    with Operators() as operators:
        layer = MoE(4, 3, 3, bias=True, capacity_factor=2, dtype=dtype)
        ids, _ = ops.route(x[:, :3], 2)
        rows, counts, plan = ops.dispatch(layer(x) + layer(x, routing=ids), ids, 3)
        pre = ops.GroupedLinear(3, 4, 8, dtype=dtype)(rows, counts)
        hidden = (
            ops.SwiGLU()(pre)
            + ops.ScaledSwiGLU()(pre, pre[:, 0])
            + ops.ClampedSwiGLU(glu_interleave_size=2)(pre)
        )
        add_aux_loss(layer, ops.combine(hidden, plan, x[:, :2]).sum()).backward()

    differentiable = {"expert_mlp", "precise_linear", "gather", "combine", "grouped_mm", "glu"}
    others = {"top_k", "sort", "checked_ids", "offsets_of", "precise_weight_grad"}
    others |= {"expert_mlp_backward", "grouped_weight_grad", "glu_backward"}
    differentiable, others = differentiable | {"gate"}, others | {"gate_backward", "seats"}
    for name in differentiable | others:
        calls = operators.arguments_of(name)
        assert calls, name
        for arguments in calls[: 3 if name == "glu" else 1]:
            fresh = torch.utils._pytree.tree_map_only(
                torch.Tensor,
                lambda t, grad=name in differentiable: (
                    t.detach().clone().requires_grad_(grad and t.is_floating_point())
                ),
                arguments,
            )
            torch.library.opcheck(getattr(torch.ops.moe_integrations, name).default, fresh)


def test_the_schemas_are_those_that_exported_programs_refer_to():
    stored = Path(__file__).parents[1] / "samples/operators-v1.txt"
    for schema in stored.read_text("utf-8").splitlines():
        name = schema.partition("(")[0].removeprefix("moe_integrations::")
        assert str(getattr(torch.ops.moe_integrations, name).default._schema) == schema


def test_fp8_rounds_two_products_and_not_the_weights_gradient():
    outcomes, rows, dy = [], torch.randn(5, 64), torch.randn(5, 32)
    for fp8 in (True, False):
        torch.manual_seed(0)
        linear, x = ops.GroupedLinear(3, 64, 32, fp8=fp8), rows.clone().requires_grad_()
        (y := linear(x, COUNTS)).backward(dy)
        outcomes.append((y, x.grad, linear.weight.grad))
    *rounded, (dw, exact_dw) = zip(*outcomes, strict=True)
    assert torch.equal(dw, exact_dw)
    for actual, exact in rounded:
        assert 2**-7 < (actual - exact).norm() / exact.norm() < 2**-4


def test_bad_input_is_named():
    linear, rows = ops.GroupedLinear(3, 4, 2), torch.ones(5, 4)
    for message, call in {
        "sum of counts, for 5 rows, holds 4": lambda: linear(rows, torch.tensor([2, 0, 2])),
        "counts, for 5 rows, holds -1": lambda: linear(rows, torch.tensor([3, -1, 3])),
        r"counts has shape \[2\]": lambda: linear(rows, COUNTS[:2]),
        "counts is torch.float32": lambda: linear(rows, COUNTS.float()),
        r"rows has shape \[5, 3\]": lambda: linear(rows[:, :3], COUNTS),
        "scale_bias is False": lambda: linear(rows, COUNTS, rows[:, 0]),
        "width 4; with glu_interleave_size=3": lambda: ops.SwiGLU(glu_interleave_size=3)(rows),
        "width 3": lambda: ops.SwiGLU()(rows[:, :3]),
        r"scales has shape \[4\]": lambda: ops.ScaledSwiGLU()(rows, rows[0]),
        "k is 5": lambda: ops.route(rows, 5),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
