"""The ways in which architectures store their experts, in memory and in files."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.models.aria.modeling_aria import AriaExperts
from transformers.models.ergo.modeling_ergo import ErgoExperts
from transformers.models.muse_spark.modeling_muse_spark import MuseSparkExperts
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts

from moe_integrations import dequantize_experts, full_state_dict, parallelize
from moe_integrations.huggingface import from_pretrained, load
from tests.huggingface.models import OURS, SMALL, assert_same, share, step, tiny
from tests.ranks import run_ranks

UNUSUAL = {
    AriaExperts: {"expert_slices": 2},  # Transposed, and fused.
    NemotronHExperts: {"expert_slices": 2},  # Not gated.
    ErgoExperts: {},  # A norm for each expert.
    MuseSparkExperts: {},  # One norm for all.
}


class Block(torch.nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def forward(self, *inputs):
        return self.experts(*inputs)


def trained_experts(kind, implementation, rows, wrap=lambda module: module):
    config = SimpleNamespace(
        _experts_implementation=implementation,
        **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
        **dict.fromkeys(["hidden_size", "moe_hidden_size"], 8),
        **dict.fromkeys(["intermediate_size", "moe_intermediate_size"], 6),
        **dict.fromkeys(["hidden_act", "mlp_hidden_act"], "silu"),
        **dict.fromkeys(["rms_norm_eps", "post_norm_eps"], 1e-2),
        moe_num_experts=4,
        moe_latent_size=None,
    )
    torch.manual_seed(0)
    block = Block(kind(config))
    for parameter in block.parameters():
        parameter.detach().normal_(std=0.5)
    x, (weights, ids) = torch.randn(4, 8), torch.rand(4, 4).topk(2)
    wrapper = wrap(block)
    step(block, wrapper(x[rows], ids[rows], weights[rows]).sin().mean())
    return full_state_dict(block)


def train_unusual_experts(rank):
    with pytest.raises(ValueError, match="parameters in common, which FSDP2 cannot shard"):
        trained_experts(MuseSparkExperts, OURS, slice(None), lambda m: parallelize(m, fsdp=True))
    return [
        trained_experts(kind, OURS, share(rank, 2), lambda m, o=options: parallelize(m, **o))
        for kind, options in UNUSUAL.items()
    ]


def test_unusual_experts_in_one_process_and_sharded():
    stock, ours = (
        [trained_experts(kind, name, slice(None)) for kind in UNUSUAL] for name in ("eager", OURS)
    )
    assert_same(ours, stock)
    assert_same(run_ranks(2, train_unusual_experts)[0], stock)


def elements_read(_, folders):
    read = []

    class Counted:
        """A file of tensors, or one of those, that counts what is taken from it."""

        def __init__(self, inner, name=""):
            self.inner, self.name = inner, name

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

        def get_slice(self, name):
            return Counted(self.inner.get_slice(name), name)

        def __getitem__(self, index):
            read[-1].append(self.inner[index].numel() if ".experts." in self.name else 0)
            return self.inner[index]

    with mock.patch.object(load, "safe_open", lambda *given: Counted(safe_open(*given))):
        for folder in folders:
            read.append([])
            from_pretrained(folder)
    return list(map(sum, read))


def test_a_rank_reads_only_its_own_experts(tmp_path):
    folders, halves = [tmp_path / "a key for each", tmp_path / "stacked"], []
    for kind, folder in zip(["mixtral", "gpt_oss"], folders, strict=True):
        tiny(kind).save_pretrained(folder)
        stored = load_file(folder / "model.safetensors")
        halves.append(sum(t.numel() for name, t in stored.items() if ".experts." in name) // 2)
    assert run_ranks(2, elements_read, folders) == [halves, halves]


def as_mxfp4(folder):
    model = tiny("gpt_oss", hidden_size=32, intermediate_size=32)
    model.config.quantization_config = {"quant_method": "mxfp4", "dequantize": True}
    model.save_pretrained(folder)
    stored = load_file(folder / "model.safetensors")
    for name in [name for name in stored if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, _, rows = stored.pop(name).shape
        stored[f"{name}_blocks"] = torch.randint(256, (experts, rows, 1, 16), dtype=torch.uint8)
        stored[f"{name}_scales"] = torch.randint(120, 127, (experts, rows, 1), dtype=torch.uint8)
    save_file(stored, folder / "model.safetensors")
    return AutoModelForCausalLM


def as_fp8(folder):
    model = tiny("qwen3_moe")
    blocks = {"weight_block_size": [4, 4], "dequantize": True}
    model.config.quantization_config = {"quant_method": "fp8"} | blocks
    model.save_pretrained(folder)
    stored = load_file(folder / "model.safetensors")
    for name in [name for name in stored if ".experts." in name]:
        stored[f"{name}_scale_inv"] = torch.rand([size // 4 for size in stored[name].shape])
        stored[name] = stored[name].to(torch.float8_e4m3fn)
    save_file(stored, folder / "model.safetensors")
    return AutoModelForCausalLM


def as_square_matrices(folder):
    """This architecture transposes a stored weight unless it has the shape of the parameter."""
    text = SMALL | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    vision = {"depth": 1, "hidden_size": 8, "num_heads": 2, "intermediate_size": 8}
    vision |= {"out_hidden_size": 16, "deepstack_visual_indexes": []}
    config = AutoConfig.for_model("qwen3_vl_moe", text_config=text, vision_config=vision)
    AutoModel.from_config(config).save_pretrained(folder)
    return AutoModel


def load_and_save(_, classes):
    for folder, model_class in classes.items():
        from_pretrained(folder, model_class, device_map="cpu").save_pretrained(folder / "again")


@pytest.mark.slow
def test_converted_weights_survive_the_round_trip(tmp_path):
    writers = as_mxfp4, as_fp8, as_square_matrices
    classes = {tmp_path / write.__name__: write(tmp_path / write.__name__) for write in writers}
    run_ranks(2, load_and_save, classes)
    for folder, model_class in classes.items():
        first, again = (model_class.from_pretrained(f) for f in (folder, folder / "again"))
        if hasattr(again.config, "quantization_config"):  # Ours has kept the codes.
            dequantize_experts(again)
        assert_same(again.state_dict(), first.state_dict())
