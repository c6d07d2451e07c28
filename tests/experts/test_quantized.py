"""A quantised layer is the dequantised one, in one process."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from moe_backends.quantized import FORMATS
from moe_integrations import MoE, dequantize_experts, quantize_experts
from tests import oracle
from tests.experts.codes import assert_same_state, dequantized, refuses
from tests.operators import Operators
from tests.oracle import assert_near
from tests.samples import SAMPLES


def quantized(format="int4", *sizes, **options):
    torch.manual_seed(0)
    layer = MoE(*sizes or (44, 37, 4), **{"balance_weight": 0} | options)
    quantize_experts(layer, format)
    return layer


def outcome(model, x):
    """The output without and with a graph, and all gradients but those of the weight matrices."""
    with torch.no_grad():
        found = {"y without a graph": model(x)}
    found["y"] = model(x := x.clone().requires_grad_())
    found["y"].float().square().sum().backward()
    trained = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return found | {"x": x.grad} | {n: g for n, g in trained.items() if "experts.w_" not in n}


def assert_same_outcome(model, twin, x, tolerance=1e-5):
    mine, right = outcome(model, x), outcome(twin, x.to(next(twin.parameters()).dtype))
    assert mine.keys() == right.keys()
    for name in right:
        assert_near(mine[name], right[name], tolerance, name)


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("format", FORMATS)
def test_output_and_gradients_are_those_of_the_dequantised_layer(format, backend):
    for tokens in (0, 1, 9, 3000):
        layer = quantized(format, 150, 70, 4, bias=tokens % 2 == 1, backend=backend)
        assert_same_outcome(layer, dequantized(layer).double(), torch.randn(tokens, 150))


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "gelu", "output_dim": 9},
        {"activation": torch.tanh, "bias": True},
        {"weigh_input": True, "capacity_factor": 0.5},
        {"shared_hidden_dim": 8, "activation": "clamped_swiglu"},
    ],
    ids=lambda options: "-".join(options),
)
def test_other_options(options):
    layer = quantized(**options)
    assert_same_outcome(layer, dequantized(layer).double(), torch.randn(20, 44))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_a_cast_keeps_the_codes_and_scales(dtype):
    layer = quantized("int8")
    before = copy.deepcopy(layer.experts.state_dict())
    assert_same_state(layer.to(dtype).experts, before)
    tolerance = {torch.bfloat16: 2**-5, torch.float16: 2**-8, torch.float64: 1e-12}[dtype]
    assert_same_outcome(layer, dequantized(layer), torch.randn(9, 44).to(dtype), tolerance)


def test_only_the_routed_weights_change_and_they_come_back_close():
    torch.manual_seed(0)
    before = copy.deepcopy(layer := MoE(44, 37, 4, bias=True, shared_hidden_dim=8))
    quantize_experts(layer, "int8")
    frozen = [name for name, p in layer.named_parameters() if not p.requires_grad]
    assert frozen == [f"experts.w_{n}{s}" for s in ("", "_scales_int8_v1") for n in ("in", "out")]
    dequantize_experts(layer)
    assert list(layer.state_dict()) == list(before.state_dict())
    for (name, now), then in zip(layer.named_parameters(), before.parameters(), strict=True):
        assert now.requires_grad
        assert_near(now, then, 0.51 / 127 if name in frozen else 0, name)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("sizes", [(2048, 768), (2880, 2880), (128, 64)], ids=str)
def test_the_share_of_bf16_s_bytes(format, sizes):
    layer = quantized(format, *sizes, 8, device="meta")
    held = sum(t.nbytes for t in (*layer.experts.parameters(), *layer.experts.buffers()))
    assert held / (2 * 8 * 3 * sizes[0] * sizes[1]) <= (0.54 if "8" in format else 0.30)


@pytest.mark.slow
def test_the_operators_pass_torch_s_checks():
    layer, x = quantized(bias=True), torch.randn(9, 44)
    with Operators() as operators:
        outcome(layer, x)
    for name in ("quantized_mm", "quantized_mlp"):
        for first, *rest in operators.arguments_of(name)[-2:]:
            rest = [t.detach() if isinstance(t, torch.Tensor) else t for t in rest]
            arguments = first.detach().requires_grad_(name == "quantized_mm"), *rest
            torch.library.opcheck(getattr(torch.ops.moe_integrations, name).default, arguments)


@pytest.mark.slow
def test_compiled():
    layer, x = quantized(bias=True), torch.randn(9, 44)
    twin = dequantized(layer)
    layer.compile(fullgraph=True, backend="aot_eager")
    assert_same_outcome(layer, twin, x)


@pytest.mark.slow
@pytest.mark.parametrize("adapt_first", [False, True])
def test_lora(adapt_first):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=2, target_modules=[], target_parameters=["w_in", "w_out"], init_lora_weights=False
    )
    model = nn.Sequential(MoE(44, 37, 4, balance_weight=0))
    if adapt_first:
        quantize_experts(model := peft.get_peft_model(model, config), "int4")
    else:
        quantize_experts(model, "int4")
        model = peft.get_peft_model(copy.deepcopy(model), config)
    assert_same_outcome(model, dequantized(model).double(), x := torch.randn(9, 44))
    assert_near(dequantized(model).merge_and_unload()(x), model(x), 1e-5)


def test_a_state_dict_and_a_pickle_keep_the_codes():
    layer, other, x = quantized(), MoE(44, 37, 4), torch.randn(5, 44)
    quantize_experts(other, "int4")
    other.load_state_dict(layer.state_dict())
    for loaded in (other, pickle.loads(pickle.dumps(layer))):
        assert torch.equal(loaded(x), layer(x))


@pytest.mark.parametrize("format", FORMATS)
def test_the_sample_of_version_1(format):
    """It has each format's layer, and the weights that it stood for when it was written."""
    stored = load_file(SAMPLES / "quantized-v1.safetensors")
    state, weights = (
        {name.removeprefix(start): t for name, t in stored.items() if name.startswith(start)}
        for start in (f"{format}.", f"dequantized.{format}.")
    )
    layer, x = quantized(format, 133, 1, 2), torch.randn(3, 133)
    layer.load_state_dict(state)
    assert_same_state(dequantized(layer), weights)
    assert_near(layer(x), oracle.moe(weights, x)[0], 1e-5)


def two_layers():
    return nn.Sequential(MoE(32, 32, 2), MoE(32, 32, 2))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -1e300])
def test_weights_that_are_not_finite(value):
    model = two_layers().double()
    model[1].experts.w_out.data[1, 5, 7] = value
    refuses(model, "1.experts.w_out has values that are not", quantize_experts, model, "int8")


def test_an_optimizer_that_holds_the_weights():
    model = two_layers()
    optimizer = torch.optim.SGD(model[1].parameters())
    refuses(model, "SGD holds 1.experts.w_in", quantize_experts, model, "int8")
    optimizer.param_groups[0]["params"] = [model[1].router.weight]
    quantize_experts(model, "int8")


def test_other_bad_input():
    model = two_layers()
    refuses(model, "format is 'int3'", quantize_experts, model, "int3")
    refuses(model, "no quantised experts", dequantize_experts, model)
    refuses(model, "no experts", quantize_experts, model[0].router, "int8")
    tied = two_layers()
    tied[1].experts.w_in = tied[0].experts.w_in
    refuses(tied, "share a weight", quantize_experts, tied, "int8")
    quantize_experts(model[1], "int4")
    state = model.state_dict()
    state[key] = state[key := "1.experts.w_in_scales_int4_v1"].repeat(1, 1, 2)
    refuses(model, "blocks of 32", model.load_state_dict, state)
    refuses(model, "1.experts is in int4 already", quantize_experts, model, "int8")
    refuses(model, "drawn anew", model[1].experts.reset_parameters)
    model[1] = MoE(32, None, 2, experts=nn.ModuleList(nn.Linear(32, 32) for _ in range(2)))
    refuses(model, "of '1' are a ModuleList", quantize_experts, model, "int8")


@pytest.mark.parametrize(
    ("stored", "message"),
    [("mxfp4_v1", "in mxfp4, version 1"), ("int3_v1", "in int3"), ("int4_v2", "version 2, but")],
)
def test_another_stored_format(stored, message):
    model, saved = two_layers(), two_layers()
    quantize_experts(model, "int4")
    quantize_experts(saved, "int4")
    state = {
        name.replace("int4_v1", stored) if name.startswith("1.") else name: tensor
        for name, tensor in saved.state_dict().items()
    }
    refuses(model, message, model.load_state_dict, state, False)
    refuses(model, "without scales", model.load_state_dict, two_layers().state_dict())
    with pytest.raises(RuntimeError, match="size mismatch"):
        two_layers().load_state_dict(saved.state_dict(), strict=False)
