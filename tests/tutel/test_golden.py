"""The adapter against what Tutel computed."""

import os

import pytest
import torch
from torch.nn import functional as F

from moe_integrations import tutel
from tests.oracle import assert_near
from tests.ranks import run_ranks
from tests.tutel import golden
from tests.tutel.golden import with_prefix

QUIRK = "top2_bpr_dropless_quirk"  # Tutel drops tokens here, though it is asked not to.
LOW_LEVEL = ["top1_cf1", "top2_cfneg1.5", "top4_dropless", "top2_bpr_cf0.5", "top2_prescore"]


def check(rank, name, fused, changes):
    os.environ.update({"LOCAL_SIZE": "2"} if changes.get("use_2dh") else {})
    layer, given = golden.build(name, rank, fused, **changes), golden.arrays(name, rank)
    state = with_prefix("state.", given)
    assert {k: t.shape for k, t in layer.state_dict().items()} == {
        k: t.shape for k, t in state.items()
    }
    for key, tensor in layer.state_dict().items():  # The seeds alone give Tutel's weights.
        assert_near(tensor * (25 if "W_fc" in key else 1), state[key], 1e-6, key)
    layer.load_state_dict(state)

    x = given["input"].requires_grad_()
    torch.manual_seed(7)
    y = layer(x, **golden.settings(name)["forward"])
    ((y * given["grad_output"]).sum() + 3 * y.l_aux).backward()
    assert y.l_aux is layer.l_aux
    for key, actual in (("output", y), ("l_aux", y.l_aux), ("grad_input", x.grad)):
        assert_near(actual, given[key], 1e-5, key)
    grads = {key: p.grad for key, p in layer.named_parameters() if p.grad is not None}
    assert grads.keys() == with_prefix("grad.", given).keys()
    for key, grad in grads.items():
        assert_near(grad, given[f"grad.{key}"], 1e-5, key)


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "lambda"])
@pytest.mark.parametrize("name", [name for name in golden.CASES if name != QUIRK])
def test_matches_tutel(name, fused):
    ranks = golden.settings(name)["world_size"]
    check(0, name, fused, {}) if ranks == 1 else run_ranks(ranks, check, name, fused, {})


@pytest.mark.slow_except("model")
@pytest.mark.parametrize("parallel_type", ["model", "auto", "adaptive:0", "adaptive:2"])
def test_every_way_to_move_tokens_matches(parallel_type):
    run_ranks(4, check, "ep4_sharded_top2", True, {"parallel_type": parallel_type, "use_2dh": True})


def test_dropless_with_batch_priority_drops_nothing():
    layer = golden.build("top2_dropless", batch_prioritized_routing=True)
    dropless = golden.arrays("top2_dropless")
    layer.load_state_dict(with_prefix("state.", dropless))
    assert_near(layer(dropless["input"]), dropless["output"], 1e-5)


@pytest.mark.parametrize("name", [name for name in LOW_LEVEL if name in golden.CASES])
def test_the_low_level_functions_make_the_same_layer(name):
    case, given, layer = golden.settings(name), golden.arrays(name), golden.build(name)
    gate, after = layer.gates[0], layer.is_postscore
    x = given["input"].flatten(0, 1).requires_grad_()
    critical, loss = tutel.top_k_routing(
        gate(x).softmax(1),
        gate.top_k,
        capacity_factor=gate.capacity_factor,
        batch_prioritized_routing=layer.batch_prioritized_routing,
    )
    assert critical[4] == case["capacity"]
    assert torch.stack(critical[1], 1).tolist() == given["route.expert"].tolist()
    assert torch.stack(critical[2], 1).tolist() == given["route.slot"].tolist()

    e = layer.experts
    hidden = F.relu(
        tutel.fast_encode(x, critical, after) @ e.batched_fc1_w.mT + e.batched_fc1_bias[:, None]
    )
    y = tutel.fast_decode(hidden @ e.batched_fc2_w + e.batched_fc2_bias[:, None], critical, after)
    ((y * given["grad_output"].flatten(0, 1)).sum() + 3 * loss).backward()
    assert_near(y, given["output"].flatten(0, 1), 1e-5)
    assert_near(x.grad, given["grad_input"].flatten(0, 1), 1e-5)


@pytest.mark.slow
def test_the_losses_that_tutel_publishes():
    torch.set_num_threads(2)
    experts = {"type": "ffn", "count_per_node": 2, "hidden_size_per_expert": 2048}
    layer = tutel.moe_layer(
        {"type": "top", "k": 1}, 2048, experts, seeds=(1, 1, 1), parallel_type="data"
    )
    torch.manual_seed(0)
    x, optimizer = torch.randn(16, 1024, 2048), torch.optim.SGD(layer.parameters(), 1e-5)

    def loss():
        return F.cross_entropy(layer(x).sum(2), torch.zeros(16, dtype=torch.int64))

    (first := loss()).backward()
    optimizer.step()
    with torch.no_grad():
        assert [first.item(), loss().item()] == pytest.approx([22.076483, 21.387951], abs=5e-5)
