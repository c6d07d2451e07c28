"""LoRA on experts as low-rank products, against PEFT's own W + BA."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from moe_integrations import EvenBatches, MoE, parallelize, shard_experts
from moe_integrations.experts.expert_map import ExpertMap
from moe_integrations.huggingface import from_pretrained, upcycle
from moe_integrations.parallel.tensors import sharded_layers
from moe_recipes.bench.lora import adapted_layer
from tests.huggingface.models import (
    OURS,
    assert_same,
    batch,
    continued,
    gradients,
    share,
    step,
    tiny,
)
from tests.ranks import run_ranks

peft = pytest.importorskip("peft")

THEIRS = ["experts.gate_up_proj", "experts.down_proj"]
OWN = ["experts.w_in", "experts.w_out"]


def lora(targets, rank=2):
    torch.manual_seed(rank)
    return peft.LoraConfig(
        r=rank, target_modules=[], target_parameters=targets, init_lora_weights=False
    )


class Largest(TorchDispatchMode):
    """The most elements that an operator has allocated."""

    elements = 0

    def __torch_dispatch__(self, function, _, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.elements = max(self.elements, result.numel())
        return result


def test_a_layer_of_granite_saves_16_mib_and_builds_nothing_of_a_weights_size():
    ours, stock = adapted_layer(OURS), adapted_layer("grouped_mm")
    x, dy = torch.randn(2, 1, 128, 1024)
    inputs, saved = [x.clone().requires_grad_() for _ in range(2)], {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with Largest() as largest, torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
        ours(inputs[0]).backward(dy)
    stock(inputs[1]).backward(dy)
    for parameter in ours.parameters():
        saved.pop(parameter.untyped_storage().data_ptr(), None)
    assert sum(saved.values()) <= 16 * 2**20
    assert largest.elements == 128 * 8 * 1024
    assert len(gradients(ours)) == 4
    actual, expected = (gradients(ours), inputs[0].grad), (gradients(stock), inputs[1].grad)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_adapters_switch_add_up_and_merge_as_on_stock(kind):
    def course(model):
        model = peft.get_peft_model(model, lora(THEIRS))
        model.add_adapter("other", lora(THEIRS, 3))
        for names in (["other"], ["default", "other"]):
            model.base_model.set_adapter(names)
            model(**batch()).loss.backward()
            yield copy.deepcopy(gradients(model))
        model.merge_adapter()
        yield model(**batch()).logits
        with model.disable_adapter():
            yield model(**batch()).logits

    actual, expected = (list(course(tiny(kind, name).double())) for name in (OURS, "eager"))
    assert_same(actual, expected)


def plain(**options):
    torch.manual_seed(0)
    layer = MoE(6, 8, 4, 2, balance_weight=0, dtype=torch.float64, **options)
    return nn.Sequential(layer)


def tokens(rows=slice(None)):
    return torch.randn(4, 5, 6, generator=torch.Generator().manual_seed(1)).double()[rows]


def by_sums(model, x):
    """The result with each W + BA as PEFT builds it."""
    bare = copy.deepcopy(model).unload()
    wrappers = [module for module in model.modules() if hasattr(module, "get_delta_weight")]
    sums = {
        f"0.experts.{w.parameter_name}": w.get_param() + w.get_delta_weight("default")
        for w in wrappers
    }
    return torch.func.functional_call(bare, sums, x)


@pytest.mark.parametrize(
    ("options", "targets"),
    [
        ({"activation": "swiglu"}, OWN),
        ({"activation": "gelu", "bias": True}, OWN[:1]),
        ({"activation": torch.tanh, "weigh_input": True}, OWN),
        ({"bias": True}, [*OWN, "experts.bias_in"]),
    ],
)
def test_a_plain_layer(options, targets):
    model = peft.get_peft_model(plain(**options), lora(targets))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    actual, expected = (
        (y, torch.autograd.grad(y.square().sum(), trained))
        for y in (model(tokens()), by_sums(model, tokens()))
    )
    torch.testing.assert_close(actual, expected)


def reverse_experts(model):
    """Each rank gets other experts, in another order."""
    whole = plain(activation="swiglu")[0].experts
    for layer, _ in sharded_layers(model):
        table = tuple(tuple(row)[::-1] for row in layer.expert_map.table[::-1])
        layer.follow(ExpertMap(table, layer.expert_map.slices))
        for name, tensor in layer.expert_tensors().items():
            tensor.data = layer.specs[name].take(getattr(whole, name).detach(), layer.shard)


def train_plain(rank):
    stock = peft.get_peft_model(plain(activation="swiglu"), lora(OWN))
    for _ in range(2):
        step(stock, 0.1 * by_sums(stock, tokens()).square().mean())
    sliced = {"expert_parallel": 1, "expert_slices": 2}
    layouts = {}, {"expert_parallel": 1}, *(sliced | {"slice_mode": m} for m in ("model", "data"))
    for number, layout in enumerate(layouts):
        model = plain(activation="swiglu")
        if number % 2 == 0:
            shard_experts(model, **layout)
        model = peft.get_peft_model(model, lora(OWN))
        ddp = parallelize(model, **layout)
        step(model, 0.1 * ddp(tokens(share(rank, 2))).square().mean())
        reverse_experts(model)
        step(model, 0.1 * ddp(tokens(share(rank, 2))).square().mean())
        torch.testing.assert_close(*map(peft.get_peft_model_state_dict, (model, stock)))
        with torch.no_grad():
            model.load_state_dict(stock.state_dict())
            torch.testing.assert_close(model.merge_and_unload()(tokens()), by_sums(stock, tokens()))


def test_a_sharded_layer_whose_experts_move_between_steps():
    run_ranks(2, train_plain)


def train_under_fsdp(rank, kind):
    def build(implementation):
        if kind == "llama":
            return peft.get_peft_model(upcycle(tiny(kind), 4, balance_weight=0), lora(OWN))
        model = tiny(kind, implementation, output_router_logits=False)
        return peft.get_peft_model(model, lora(THEIRS))

    step(stock := build("eager"), stock(**batch()).loss)
    for expert_parallel in (1, 2):
        model = parallelize(build(OURS), expert_parallel, fsdp=True)
        for inputs, weight in EvenBatches([batch()] * (1 - rank), model):  # Rank 1 has no data.
            step(model, weight * model(**inputs).loss)
        assert continued(model, 0, 1 + 3 * rank) == continued(stock, 0, 1 + 3 * rank)
        assert_same(model(**batch()).logits, stock(**batch()).logits)
        with pytest.raises(ValueError, match="save the adapter, and merge it"):
            model.merge_adapter()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt_oss", "llama"])
def test_adapters_under_fsdp(kind):
    run_ranks(2, train_under_fsdp, kind)


def load_finished(rank, folder, expected):
    layout = {"expert_parallel": 1, "expert_slices": 2}
    added = peft.PeftModel.from_pretrained(from_pretrained(folder / "base"), folder / "adapter")
    with torch.no_grad():
        assert_same(added(**batch()).logits, expected)
        assert_same(parallelize(added)(**batch()).logits, expected)
        assert_same(from_pretrained(folder / "adapter", **layout)(**batch()).logits, expected)


@pytest.mark.slow_except("qwen3_moe")
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss", "llama"])
def test_a_finished_adapter_loads_onto_a_sharded_model(kind, tmp_path):
    base = upcycle(tiny(kind), 4) if kind == "llama" else tiny(kind, "eager")
    base.save_pretrained(tmp_path / "base")
    stock = peft.get_peft_model(base, lora(OWN if kind == "llama" else THEIRS))
    stock.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
    stock.save_pretrained(tmp_path / "adapter")
    expected = stock.merge_and_unload()(**batch()).logits.detach()
    run_ranks(2, load_finished, tmp_path, expected)
