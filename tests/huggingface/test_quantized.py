"""Quantised experts in transformers models, against transformers' own dequantised ones."""

import copy
import json
import weakref

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

from moe_integrations import dequantize_experts, full_state_dict, quantize_experts, shard_experts
from moe_integrations.huggingface import from_pretrained, quantized_files, upcycle
from tests import ranks
from tests.experts.codes import assert_same_state, dequantized, refuses
from tests.huggingface.models import assert_same, batch, gradients, share, tiny
from tests.oracle import assert_near
from tests.ranks import here, run_ranks
from tests.samples import SAMPLES

IDS = batch()["input_ids"]
WIDE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}


def stock_twin(model):
    (twin := dequantized(model)).set_experts_implementation("eager")
    return twin


def assert_same_logits(model, other):
    assert_near(model.eval()(IDS).logits, other.eval()(IDS).logits, 1e-5)


def codes_in(model):
    return [p for p in model.parameters() if p.dtype == torch.int32]


@pytest.mark.parametrize(("kind", "format"), [("qwen2_moe", "int8"), ("gpt_oss", "int4")])
def test_loss_and_gradients(kind, format):
    quantize_experts(model := tiny(kind, "eager"), format)
    twin = stock_twin(model)
    assert_same_logits(model, twin)
    for one in (model, twin):
        one(**batch()).loss.backward()
    found = gradients(model)
    assert len(found) == len(gradients(twin)) - 4
    assert_same(found, {name: gradients(twin)[name] for name in found})
    model.set_experts_implementation("eager")
    with pytest.raises(ValueError, match="quantised experts need"):
        model(IDS)


def adapted(model):
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False
    )
    torch.manual_seed(0)
    return peft.get_peft_model(model, config)


@pytest.mark.slow_except("gpt_oss")
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_lora(kind):
    quantize_experts(model := tiny(kind), "nf4")
    twin, model = adapted(stock_twin(model)), adapted(copy.deepcopy(model))
    for one in (model, twin):
        one(**batch()).loss.backward()
    assert_same(gradients(model), gradients(twin))
    with pytest.raises(ValueError, match="call dequantize_experts first"):
        model.merge_adapter()
    assert_same_logits(dequantized(model).merge_and_unload(), twin)


@pytest.mark.slow_except("mixtral")
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "deepseek_v3", "llama"])
def test_loading_saving_and_loading_again(kind, tmp_path):
    model = upcycle(tiny(kind, "eager"), 4) if kind == "llama" else tiny(kind)
    model.save_pretrained(tmp_path / "floats")
    loaded = from_pretrained(tmp_path / "floats", quantize="int4")
    quantize_experts(model, "int4")
    assert_same_state(loaded, model.state_dict())
    loaded.save_pretrained(tmp_path / "codes")
    for load in (from_pretrained, AutoModelForCausalLM.from_pretrained):
        assert_same_state(again := load(tmp_path / "codes"), model.state_dict())
        assert_same_logits(again, model)

    dequantize_experts(again)
    again.save_pretrained(tmp_path / "back")
    names = [load_file(tmp_path / name / "model.safetensors").keys() for name in ("floats", "back")]
    assert names[0] == names[1]
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "back"), model)


def test_one_tensor_of_floats_is_in_memory_at_a_time(tmp_path, monkeypatch):
    tiny("mixtral").save_pretrained(tmp_path)
    read, stock = [], quantized_files.quantize

    def watched(weight, format):
        assert not any(earlier() is not None for earlier in read)
        read.append(weakref.ref(weight))
        return stock(weight, format)

    def load_rest(model, stored, *others):
        assert not any("experts" in key for key in stored)
        return model._load_pretrained_model(model, stored, *others)

    load = quantized_files.CodeReader.load
    monkeypatch.setattr(quantized_files, "quantize", watched)
    monkeypatch.setattr(
        quantized_files.CodeReader, "load", lambda self, _, *rest: load(self, load_rest, *rest)
    )
    assert len(codes_in(from_pretrained(tmp_path, quantize="int8"))) == len(read) == 4


def test_a_folder_describes_what_the_model_holds_when_it_is_saved(tmp_path):
    def reloads(model):
        model.save_pretrained(tmp_path)
        assert_same_state(from_pretrained(tmp_path), model.state_dict())

    model = tiny("mixtral")
    twin, (first, second) = type(model)(model.config), model.model.layers
    quantize_experts(first, "int4")
    reloads(model)
    reloads(twin)
    quantize_experts(second, "int8")
    with pytest.raises(ValueError, match="only one format"):
        model.save_pretrained(tmp_path)
    dequantize_experts(first)
    reloads(model)


def test_a_device_map_counts_the_codes(tmp_path):
    (model := tiny("mixtral", intermediate_size=1024)).save_pretrained(tmp_path)
    options = {"device_map": "auto", "offload_folder": tmp_path / "offloaded"}
    options["max_memory"] = {"cpu": model.get_memory_footprint() * 3 // 4}
    loaded = from_pretrained(tmp_path, quantize="int4", **options)
    with pytest.raises(ValueError, match="is offloaded"):
        quantize_experts(AutoModelForCausalLM.from_pretrained(tmp_path, **options), "int4")
    with pytest.raises(ValueError, match="on the disk"):
        from_pretrained(tmp_path, quantize="int4", **options | {"max_memory": {"cpu": 1000}})
    quantize_experts(model, "int4")
    assert_same_logits(loaded, model)


def test_a_folder_that_lacks_codes(tmp_path):
    quantize_experts(model := upcycle(tiny("llama", None), 4), "int4")
    model.save_pretrained(tmp_path)
    rewrite(tmp_path, lambda name, _: {} if name.endswith("w_out") else None)
    with pytest.raises(ValueError, match=r"have no .*w_out"):
        from_pretrained(tmp_path)


def rewrite(folder, tensors=None, **settings):
    """`tensors(name, tensor)` gives what is stored in a tensor's place, or None to keep it."""
    stored = load_file(path := folder / "model.safetensors")
    for name in list(stored) if tensors else ():
        if (replacement := tensors(name, stored[name].clone())) is not None:
            del stored[name]
            stored |= replacement
    save_file({name: t.clone() for name, t in stored.items()}, path, {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = config.get("quantization_config", {}) | settings
    (folder / "config.json").write_text(json.dumps(config))


def in_mxfp4(folder):
    def blocks_and_scales(name, weight):
        if not name.endswith(("gate_up_proj", "down_proj")):
            return None
        shape = len(weight), weight.shape[2], weight.shape[1] // 32
        blocks, scales = torch.randint(256, (*shape, 16)), torch.randint(121, 125, shape)
        return {f"{name}_blocks": blocks.byte(), f"{name}_scales": scales.byte()}

    tiny("gpt_oss", **WIDE).save_pretrained(folder)
    rewrite(folder, blocks_and_scales, quant_method="mxfp4")
    return Mxfp4Config(dequantize=True)


def in_block_fp8(folder, kind="qwen3_moe", size=128, **sizes):
    def codes_and_scales(name, weight):
        if not name.endswith("_proj.weight") or any(n > size and n % size for n in weight.shape):
            return None
        scales = (1 + torch.rand([-(-n // size) for n in weight.shape])) / 2000
        codes = (100 * torch.randn(weight.shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {name: codes, f"{name}_scale_inv": scales}

    sizes = {"hidden_size": size, "moe_intermediate_size": 2 * size, "num_hidden_layers": 2} | sizes
    tiny(kind, initializer_range=0.02, **sizes).save_pretrained(folder)
    rewrite(folder, codes_and_scales, quant_method="fp8", weight_block_size=[size, size])
    return FineGrainedFP8Config(dequantize=True)


@pytest.mark.parametrize(
    "publish",
    [in_mxfp4, in_block_fp8, lambda folder: in_block_fp8(folder, "deepseek_v3", 32)],
    ids=["gpt_oss", "qwen3_moe", "deepseek_v3"],
)
def test_published_formats_load_bit_for_bit(publish, tmp_path):
    options = {"quantization_config": publish(tmp_path), "experts_implementation": "eager"}
    stock = AutoModelForCausalLM.from_pretrained(tmp_path, **options).float()
    model, info = from_pretrained(tmp_path, output_loading_info=True)
    assert codes_in(model)
    assert not any(info.values())
    assert_same_state(dequantized(model), stock.state_dict())
    assert_same_logits(model, stock)
    model.save_pretrained(tmp_path / "again")
    assert_same_state(from_pretrained(tmp_path / "again"), model.state_dict())
    assert not codes_in(
        from_pretrained(tmp_path, quantization_config=options["quantization_config"])
    )


def test_fp8_blocks_that_do_not_divide_and_a_layer_that_is_left_in_floats(tmp_path):
    def partly(name, weight):
        if "layers.1.mlp.experts" not in name:
            return None
        scales = torch.rand([-(-n // 32) for n in weight.shape])
        codes = weight.to(torch.float8_e4m3fn)
        factors = torch.kron(scales, torch.ones(32, 32))[: weight.shape[0], : weight.shape[1]]
        floats[name] = codes.float() * factors
        return {name: codes, f"{name}_scale_inv": scales}

    floats = {}
    for name in ("codes", "floats"):
        tiny("qwen3_moe", moe_intermediate_size=41).save_pretrained(tmp_path / name)
    rewrite(tmp_path / "codes", partly, quant_method="fp8", weight_block_size=[32, 32])
    path = tmp_path / "floats/model.safetensors"
    save_file({n: t.clone() for n, t in load_file(path).items()} | floats, path, {"format": "pt"})
    from_pretrained(tmp_path / "codes").save_pretrained(tmp_path / "again")
    model = from_pretrained(tmp_path / "again")
    assert len(codes_in(model)) == 2
    assert_same_state(dequantized(model), from_pretrained(tmp_path / "floats").state_dict())


def test_the_sample_of_version_1():
    model = AutoModelForCausalLM.from_pretrained(SAMPLES / "quantized-model-v1")
    logits = load_file(SAMPLES / "quantized-model-v1/logits.safetensors")["logits"]
    assert len(codes_in(model)) == 2
    assert_near(model(torch.arange(8)[None]).logits, logits, 1e-5)


def test_bad_input(tmp_path):
    def refused(message, folder, **options):
        with pytest.raises(ValueError, match=message):
            from_pretrained(tmp_path / folder, **options)

    model = tiny("mixtral", "eager")
    model.save_pretrained(tmp_path / "floats")
    refused("quantize is 'int3'", "floats", quantize="int3")
    refused("is 'eager'", "floats", quantize="int8", experts_implementation="eager")
    refused("experts_device is 'cuda'", "floats", experts_device="cuda")
    refused("must be one device", "floats", experts_device="cpu", device_map="auto")
    from_pretrained(tmp_path / "floats", quantize="int8").save_pretrained(tmp_path / "codes")
    refused("in int8 already", "codes", quantize="int4")
    rewrite(tmp_path / "codes", version=2)
    refused("version 2; this release reads", "codes")
    rewrite(tmp_path / "codes", version=1, format="int3")
    refused("stored in int3", "codes")
    rewrite(tmp_path / "codes", format="fp8")
    refused("no .*scales_fp8_v1", "codes")

    model.model.layers[1].mlp.experts.down_proj.data[0, 0, 0] = torch.inf
    refuses(model, "not finite", quantize_experts, model, "int8")
    assert model.config._experts_implementation == "eager"
    model.save_pretrained(tmp_path / "broken")
    refused("down_proj has values that are not finite", "broken", quantize="int8")
    in_mxfp4(tmp_path / "mxfp4")
    refused("in mxfp4 already", "mxfp4", quantize="int4")
    rewrite(tmp_path / "mxfp4", lambda name, t: {name: t | 255} if "scales" in name else None)
    refused("not finite", "mxfp4")


def load_sharded(rank, folder, options):
    right = torch.load(folder / "right.pt", weights_only=False)
    for layout in ({"expert_parallel": 2}, {"expert_parallel": 1, "expert_slices": 2}):
        model = from_pretrained(folder, **options, **layout)
        assert 2 * sum(map(torch.numel, codes_in(model))) == sum(map(torch.numel, codes_in(right)))
        model.save_pretrained(folder / "again")
        for one in (model, from_pretrained(folder / "again", **layout)):
            assert_near(one(IDS[share(rank, 2)]).logits, right(IDS).logits[share(rank, 2)], 1e-5)
            if state := full_state_dict(one):
                assert_same_state(right, state)

    model, twin = adapted(from_pretrained(folder, **options, **layout)), adapted(stock_twin(right))
    assert_near(model(IDS[share(rank, 2)]).logits, twin(IDS).logits[share(rank, 2)], 1e-5)
    shard_experts(late := dequantized(right), **layout)
    quantize_experts(late, "int4")
    quantize_experts(twin := dequantized(right), "int4")
    assert_near(late(IDS[share(rank, 2)]).logits, twin(IDS).logits[share(rank, 2)], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["floats", "mxfp4", "fp8"])
def test_each_rank_loads_its_own_codes(source, tmp_path):
    options = {"quantize": "int4"} if source == "floats" else {}
    if source == "floats":
        tiny("mixtral", **WIDE).save_pretrained(tmp_path)
    else:
        in_mxfp4(tmp_path) if source == "mxfp4" else in_block_fp8(tmp_path, size=32)
    torch.save(from_pretrained(tmp_path, **options), tmp_path / "right.pt")
    run_ranks(2, load_sharded, tmp_path, options)


def train_beside_the_host(rank, folder, format, sharded):
    """The stand-in for a GPU refuses any operator that mixes its tensors with the CPU's."""
    device, ids = here(), IDS.cpu()
    torch.set_default_device("cpu")
    right = torch.load(folder / "right.pt", weights_only=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.distributed, "is_initialized", lambda: sharded)
        model = from_pretrained(folder, quantize=format, experts_device="cpu", device_map=device)
    for name, parameter in model.to(device).named_parameters():
        assert parameter.is_cpu == ("experts" in name), name
    logits = []
    for one, given in ((model, ids.to(device)), (right, ids)):
        logits.append(one(given).logits)
        F.cross_entropy(logits[-1].flatten(0, 1), given.flatten()).backward()
    assert_near(logits[0].cpu(), logits[1], 1e-5)
    found = {name: grad.cpu() for name, grad in gradients(model).items() if "experts" not in name}
    assert_same(found, {name: gradients(right)[name] for name in found})
    assert model.double().model.layers[0].mlp.experts.down_proj_bias.dtype == torch.float64


@pytest.mark.slow
@pytest.mark.parametrize(("format", "sharded"), [(None, False), ("int4", True)])
def test_experts_in_host_memory(format, sharded, tmp_path, monkeypatch):
    tiny("gpt_oss", output_router_logits=False).save_pretrained(tmp_path)
    torch.save(from_pretrained(tmp_path, quantize=format), tmp_path / "right.pt")
    monkeypatch.setattr(ranks, "BACKEND", "nccl")
    run_ranks(1 + sharded, train_beside_the_host, tmp_path, format, sharded)
