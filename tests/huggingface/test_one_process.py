import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

from moe_integrations.huggingface import from_pretrained
from tests.huggingface.models import OURS, SPARSE, assert_same, batch, gradients, tiny
from tests.operators import Operators


def assert_as_stock(kind, **options):
    ours, stock = tiny(kind, **options), tiny(kind, "eager", **options)
    actual, expected = ours(**batch()), stock(**batch())
    for output in (actual, expected):
        output.loss.backward()
    for field in ("logits", "loss", "router_logits"):
        assert_same(actual.get(field), expected.get(field))
    assert_same(gradients(ours), gradients(stock))
    return ours


@pytest.mark.parametrize("kind", SPARSE)
def test_logits_gradients_and_saved_folder_are_those_of_stock(kind, tmp_path):
    model = assert_as_stock(kind).eval()
    model.save_pretrained(tmp_path)
    for loaded in (AutoModelForCausalLM.from_pretrained(tmp_path), from_pretrained(tmp_path)):
        assert_same(loaded(**batch()).logits, model(**batch()).logits)


@pytest.mark.parametrize(
    ("kind", "activation", "fused"),
    [
        ("mixtral", "silu", True),
        ("mixtral", "gelu", True),
        ("mixtral", "gelu_pytorch_tanh", True),
        ("mixtral", "mish", False),
        ("gpt_oss", "silu", True),
    ],
)
def test_known_activations_are_fused(kind, activation, fused):
    model = assert_as_stock(kind, hidden_act=activation)
    with Operators() as operators:
        model(**batch())
    assert ("moe_integrations::expert_mlp" in operators.names) == fused
    assert ("moe_integrations::grouped_mm" in operators.names) != fused


def test_the_id_past_the_last_expert_is_no_expert():
    ours, stock = (tiny("mixtral", name).model.layers[0].mlp.experts for name in (OURS, "eager"))
    inputs = torch.randn(3, 16), torch.tensor([[0, 4], [4, 4], [3, 1]]), torch.rand(3, 2)
    assert_same(ours(*inputs), stock(*inputs))


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_half_precision_and_autocast(kind):
    experts = tiny(kind).model.layers[0].mlp.experts
    x, ids, weights = torch.randn(9, 16), torch.rand(9, 4).topk(2).indices, torch.rand(9, 2)
    exact = experts(x, ids, weights)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = experts(x, ids, weights)
    half = copy.deepcopy(experts).bfloat16()(x.bfloat16(), ids, weights.bfloat16())
    assert (mixed.dtype, half.dtype) == (torch.float32, torch.bfloat16)
    for y in (mixed, half):
        assert 0 < (y - exact).norm() < 0.02 * exact.norm()


@pytest.mark.slow_except("mixtral")
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_a_block_compiles_to_one_graph(kind):
    block, x = tiny(kind).model.layers[0].mlp, torch.randn(2, 3, 16)
    assert_same(torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x))
