"""The layer in one process, against the oracle."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moe_integrations import MoE, add_aux_loss, routing_stats
from moe_integrations.routing import Router
from moe_recipes.bench.measure import saved_bytes
from tests import oracle
from tests.models import DIM, assert_same, layer_with, loss_of, tokens
from tests.operators import Operators
from tests.oracle import assert_near


def check(layer, x, tolerance, forward=None, **settings):
    """Output, auxiliary loss and every gradient."""
    state = {name: p.detach().double().requires_grad_() for name, p in layer.named_parameters()}
    x, exact_x = x.clone().requires_grad_(), x.double().clone().requires_grad_()
    y = (forward or layer)(x)
    total = add_aux_loss(layer, loss_of(y.double()))
    exact_y, balance, z = oracle.moe(state, exact_x, **settings)
    exact_total = loss_of(exact_y) + layer.balance_weight * balance + layer.z_weight * z
    total.backward()
    exact_total.backward()
    assert_near(y, exact_y, tolerance, "y")
    assert_near(total, exact_total, tolerance, "loss")
    assert_near(x.grad, exact_x.grad, tolerance, "x")
    for name, parameter in layer.named_parameters():
        exact = torch.zeros_like(state[name]) if state[name].grad is None else state[name].grad
        assert_near(parameter.grad, exact, tolerance, name)
    return y


@given(
    st.integers(0, 20),
    st.integers(2, 7),
    st.data(),
    st.sampled_from([*oracle.PLAIN, *oracle.GATED, torch.tanh]),
    st.sampled_from([0, 0.25, 1, 100]),
    st.booleans(),
    st.sampled_from([0, 5]),
)
def test_any_setting_equals_the_oracle(count, experts, data, activation, factor, bias, shared):
    k = data.draw(st.integers(1, experts))
    normalize = data.draw(st.sampled_from([None, True, False]))
    settings = {"activation": activation, "capacity_factor": factor, "normalize": normalize}
    losses = {"balance_weight": 0.5, "z_weight": 0.25}
    torch.manual_seed(count)
    layer = MoE(DIM, 6, experts, k, bias=bias, shared_hidden_dim=shared, **losses, **settings)
    check(layer.double(), tokens(count, 1), 1e-12, k=k, **settings)


@pytest.mark.parametrize("backend", ["reference", "auto"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-5), (torch.float16, 2**-8)]
)
def test_each_dtype_on_each_backend(dtype, tolerance, backend):
    layer = MoE(DIM, 33, 5, bias=True, shared_hidden_dim=9, backend=backend, dtype=dtype)
    assert check(layer, tokens(40, 0).to(dtype), tolerance).dtype == dtype


@pytest.mark.parametrize("backend", ["reference", "auto"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_keeps_the_router_in_fp32(dtype, backend):
    layer, x = MoE(DIM, 33, 5, shared_hidden_dim=4, backend=backend), tokens(40, 0).to(dtype)
    assert check(layer, x, 2**-5, torch.autocast("cpu")(layer)).dtype == torch.bfloat16
    with torch.autocast("cpu"):
        logits = layer.router(x, None, 2).logits
    assert_near(logits, x.double() @ layer.router.weight.double().T, 1e-6)


def test_parameters_have_the_documented_names_and_shapes():
    layer = MoE(3, 5, 4, bias=True, shared_hidden_dim=2)
    assert {name: list(t.shape) for name, t in layer.state_dict().items()} == {
        "router.weight": [4, 3],
        "experts.w_in": [4, 10, 3],
        "experts.w_out": [4, 3, 5],
        "experts.bias_in": [4, 10],
        "experts.bias_out": [4, 3],
        "shared.w_in": [4, 3],
        "shared.w_out": [3, 2],
        "shared.bias_in": [4],
        "shared.bias_out": [3],
    }


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (0, 3), (2, 3, 4)])
def test_any_leading_dimensions_strides_and_mode(shape):
    layer = MoE(DIM, 5, 4, shared_hidden_dim=3, capacity_factor=2.0, balance_scope="sequence")
    x = torch.randn(DIM, 2, *shape)[:, 0].movedim(0, -1)
    y = layer(x)
    y += 1  # The output can be changed in place.
    add_aux_loss(layer, y.sum()).backward()
    with torch.inference_mode():
        assert torch.equal(layer(x.reshape(-1, DIM).contiguous()).view(x.shape) + 1, y)
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


@pytest.mark.parametrize("padding", [0.0, 1e30, torch.nan])
@pytest.mark.parametrize("real", [0, 9])
def test_padding_counts_nowhere(real, padding):
    options = {"capacity_factor": 0.75, "shared_hidden_dim": 3, "z_weight": 0.1}
    plain, masked = layer_with("built-in", **options), layer_with("built-in", **options)
    mask = torch.randperm(20) < real
    x = tokens(20, 0).masked_fill(~mask[:, None], padding).requires_grad_()
    y, expected = masked(x.view(4, 5, DIM), mask.view(4, 5)).view(20, DIM), plain(x.detach()[mask])
    losses = add_aux_loss(masked, y.sum()), add_aux_loss(plain, expected.sum())
    sum(losses).backward()
    assert_same(y[mask], expected)
    assert_same(*losses)
    assert_same(routing_stats(masked), routing_stats(plain))
    assert_same([p.grad for p in masked.parameters()], [p.grad for p in plain.parameters()])
    assert not y[~mask].any()
    assert not x.grad[~mask].any()
    assert real or losses[0] == 0


@pytest.mark.parametrize("backend", ["reference", "auto"])
@pytest.mark.parametrize("activation", ["relu", "swiglu"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_bad_token_gives_nan_for_itself_only(bad, activation, backend):
    layer, x = MoE(DIM, 5, 4, activation=activation, backend=backend), torch.randn(6, DIM)
    clean = layer(x)
    x[2, 3] = bad
    y = layer(x)
    assert y[2].isnan().all()
    assert_near(y[[0, 1, 3, 4, 5]], clean[[0, 1, 3, 4, 5]], 1e-6)


@pytest.mark.parametrize("frozen", ["experts", "router"])
def test_frozen_parts_get_no_gradient_computed(frozen):
    layer, thawed = MoE(DIM, 5, 4), "router" if frozen == "experts" else "experts"
    whole, x = copy.deepcopy(layer), torch.randn(9, DIM)
    getattr(layer, frozen).requires_grad_(False)
    with Operators() as operators:
        add_aux_loss(layer, layer(x).sum()).backward()
    add_aux_loss(whole, whole(x).sum()).backward()
    wanted = operators.arguments_of("expert_mlp_backward")[0][10]
    assert wanted[:4] == [False, thawed == "router", thawed == "experts", thawed == "experts"]
    assert len(operators.arguments_of("precise_weight_grad")) == (thawed == "router")
    assert_same(*([p.grad for p in getattr(m, thawed).parameters()] for m in (layer, whole)), 0)


def test_nothing_is_as_large_as_tokens_by_k_by_experts():
    layer, x = MoE(4, 2, 32, 8, capacity_factor=1.0, z_weight=0.1), torch.randn(128_000, 4)
    with Operators() as operators:
        add_aux_loss(layer, layer(x).sum()).backward()
    results = [r for *_, result in operators.calls for r in torch.utils._pytree.tree_leaves(result)]
    assert max(r.numel() for r in results if isinstance(r, torch.Tensor)) == 128_000 * 32


@pytest.mark.parametrize("backend", ["reference", "auto"])
def test_backward_keeps_little_but_the_first_product(backend):
    layer = MoE(512, 128, 64, 8, backend=backend, dtype=torch.bfloat16)
    first_product = 256 * 8 * 2 * 128 * 2
    x = torch.randn(256, 512, dtype=torch.bfloat16, requires_grad=True)
    assert first_product < saved_bytes(layer, x) < 1.15 * first_product


def test_copies_and_pickles_at_any_time():
    layer, x = layer_with("built-in"), tokens(5, 0)
    y = layer(x)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert add_aux_loss(twin, torch.zeros(())) == 0  # The call was the original's.
        assert torch.equal(twin(x), y)
    assert add_aux_loss(layer, torch.zeros(())) > 0


def test_reset_parameters_from_meta_draws_what_the_constructor_does():
    expected = MoE(DIM, 5, 4, bias=True, shared_hidden_dim=3, shared_gate=True).state_dict()
    torch.manual_seed(0)
    with torch.device("meta"):
        layer = MoE(DIM, 5, 4, bias=True, shared_hidden_dim=3, shared_gate=True)
    layer.to_empty(device="cpu").reset_parameters()
    assert_same(layer.state_dict(), expected, 0)


def test_importing_loads_no_framework():
    heavy = {"lightning", "hydra", "fairseq", "transformers", "triton", "torch._dynamo"}
    program = f"import sys, moe_integrations; print(sorted(sys.modules.keys() & {heavy}))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_a_second_derivative_raises():
    layer, x = MoE(DIM, 5, 4, balance_weight=0), torch.randn(3, DIM, requires_grad=True)
    (grad,) = torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="moe_integrations.*_backward.*no autograd formula"):
        grad.square().sum().backward()


def test_the_dtype_and_backend_reach_your_own_modules():
    experts = torch.nn.ModuleList(torch.nn.Linear(DIM, 1) for _ in range(2))
    options = {"shared_hidden_dim": 2, "backend": "reference", "dtype": torch.float64}
    layer = MoE(DIM, None, 2, router=Router(DIM, 2), experts=experts, **options)
    assert {p.dtype for p in layer.parameters()} == {torch.float64}
    assert layer.router.backend == "reference"
    with pytest.raises(ValueError, match="output_dim is 7; the experts give 1"):
        layer(tokens(3, 0))


def test_a_call_in_inference_runs_no_operator_but_its_four_kernels():
    """Each further one would add microseconds to every layer of a model that decodes."""
    layer, x = MoE(8, 4, 4), torch.randn(1, 8)
    with torch.no_grad(), Operators() as operators:
        layer(x)
    assert [name for name, *_ in operators.calls] == [
        f"moe_integrations::{name}" for name in ("precise_linear", "gate", "sort", "expert_mlp")
    ]
