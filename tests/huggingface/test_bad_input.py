import pytest
import torch
from safetensors.torch import load_file, save_file

from moe_integrations import parallelize, shard_experts
from moe_integrations.huggingface import from_pretrained
from tests.huggingface.models import assert_same, batch, tiny
from tests.ranks import run_ranks


def test_a_model_without_the_experts_interface_is_not_loaded(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="LlamaForCausalLM has no experts"):
        from_pretrained(tmp_path)


def refuse(rank, folder):
    quantized = tiny("mixtral")
    quantized.model.layers[1].mlp.experts.to(torch.float8_e4m3fn)
    other_experts = tiny("jetmoe", num_local_experts=4, num_attention_heads=4, kv_channels=4)
    for model, message in [
        (quantized, "load the model dequantized"),
        (other_experts, "JetMoeForCausalLM has no experts"),
        (quantized.model.layers[0].mlp.experts, "give the block or model"),
    ]:
        before = repr(model), set(vars(model))
        with pytest.raises(ValueError, match=message):
            parallelize(model)
        assert (repr(model), set(vars(model))) == before

    model = tiny("mixtral", num_local_experts=3)
    with pytest.raises(ValueError, match="does not divide"):
        parallelize(model, 2)
    assert_same(
        model(**batch()).loss, tiny("mixtral", "eager", num_local_experts=3)(**batch()).loss
    )

    with pytest.warns(UserWarning, match="stays whole on every rank"):
        shard_experts(tiny("mixtral", "eager"))

    shard_experts(model := tiny("mixtral"))
    with pytest.raises(ValueError, match="only this rank's experts"):
        model.save_pretrained(folder / "shard", state_dict=model.state_dict())
    model.set_experts_implementation("eager")
    with pytest.raises(ValueError, match="sharded experts need 'moe_integrations'"):
        model(**batch())

    with pytest.raises((OSError, ValueError), match="model.safetensors"):
        from_pretrained(folder / ["whole", "no weights"][rank])
    with pytest.raises(ValueError, match="hold 3 tensors like .*w1.*has 4 experts"):
        from_pretrained(folder / "short")


def test_what_cannot_be_sharded_raises_on_every_rank(tmp_path):
    model = tiny("mixtral")
    model.config.save_pretrained(tmp_path / "no weights")
    for name in ("whole", "short"):
        model.save_pretrained(tmp_path / name)
    tensors = load_file(tmp_path / "whole" / "model.safetensors")
    del tensors["model.layers.1.block_sparse_moe.experts.0.w1.weight"]
    save_file(tensors, tmp_path / "short" / "model.safetensors")
    run_ranks(2, refuse, tmp_path)
