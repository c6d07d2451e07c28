"""The experts' options, against the oracle's single expert."""

import pytest
import torch

from moe_integrations import MoE, Routing
from tests import oracle
from tests.models import DIM, HIDDEN, KINDS, assert_same, layer_with, tokens


def one_expert(layer, e, token):
    if isinstance(layer.experts, torch.nn.ModuleList):
        return layer.experts[e](token)
    if hasattr(layer.experts, "weight"):
        return (layer.experts.weight[e] @ token).tanh()
    return oracle.expert(token, *(p[e] for p in layer.experts.parameters()), "swiglu")


@pytest.mark.parametrize("weigh_input", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_with_the_weight_after_or_before(kind, weigh_input):
    layer, x = (
        layer_with(kind, weigh_input=weigh_input, balance_weight=0),
        tokens(5, 0).requires_grad_(),
    )
    ids = torch.tensor([[0, 2], [2, -1], [1, 0], [-1, -1], [2, 2]])
    weights = torch.rand(5, 2, dtype=torch.float64, requires_grad=True)

    def term(t, j):
        if ids[t, j] < 0:
            return torch.zeros(DIM)
        if weigh_input:
            return one_expert(layer, ids[t, j], weights[t, j] * x[t])
        return weights[t, j] * one_expert(layer, ids[t, j], x[t])

    y = layer(x, routing=Routing(ids, weights))
    expected = torch.stack([term(t, 0) + term(t, 1) for t in range(5)])
    assert_same(y, expected)
    inputs = (x, weights, *layer.experts.parameters())
    exact = torch.autograd.grad(expected.square().sum(), inputs, materialize_grads=True)
    assert_same(torch.autograd.grad(y.square().sum(), inputs), exact)


def test_a_gated_shared_expert_and_another_output_size():
    options = {"output_dim": 3, "shared_hidden_dim": 4, "shared_gate": True}
    layer, x = layer_with("built-in", **options), tokens(6, 0)
    layer.shared.gate.data.normal_()
    state = layer.state_dict()
    shared = [state.pop(f"shared.{name}") for name in ("w_in", "w_out", "bias_in", "bias_out")]
    gated = torch.stack(
        [(t @ layer.shared.gate[0]).sigmoid() * oracle.expert(t, *shared, "swiglu") for t in x]
    )
    assert_same(layer(x), oracle.moe(state, x)[0] + gated)
    assert gated.shape == (6, 3)


def test_dropout_falls_on_the_hidden_layer():
    layer = MoE(HIDDEN, HIDDEN, 1, 1, activation="silu", dropout=0.25)
    layer.experts.w_out.data = torch.eye(HIDDEN)[None]
    x = torch.randn(200, HIDDEN)
    dropped, whole = layer(x), layer.eval()(x)
    assert (dropped == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    torch.testing.assert_close(dropped, whole.where(dropped != 0, 0) / 0.75)
