"""`model.quantize`, and `--quantize` of the commands. No test looks at a time."""

import math
import shutil

import pytest
import torch
from torch.nn import functional as F

from moe_backends.quantized import FORMATS
from moe_integrations import dequantize_experts, quantize_experts
from moe_recipes import cli
from moe_recipes.arguments import QUANTIZED_FORMATS
from moe_recipes.bench import compare
from moe_recipes.corpus.tokenizer import PretrainedTokenizer
from tests.operators import Operators
from tests.recipes.pretrained import RUN, load, val_loss_of
from tests.recipes.runs import TEXT, moe_train
from tests.samples import SAMPLES


def rounded(source, folder, format):
    """A copy of a model's folder, in floats, with the experts that its codes would stand for."""
    shutil.copytree(source, folder)
    quantize_experts(model := load(source)[0], format)
    dequantize_experts(model)
    model.save_pretrained(folder)
    return folder


def generated(capsys, source, *options):
    cli.main(["generate", str(source), "--prompt", "a", "--length", "6", *options])
    return capsys.readouterr().out


def formats_used(capsys, source, *options):
    with Operators() as operators:
        generated(capsys, source, *options)
    calls = operators.arguments_of("quantized_mlp") + operators.arguments_of("quantized_mm")
    return {value for call in calls for value in call if isinstance(value, str)} & FORMATS.keys()


def test_the_commands_offer_every_format():
    assert tuple(FORMATS) == QUANTIZED_FORMATS


@pytest.mark.slow
@pytest.mark.parametrize("rank", [2, "null"])
def test_finetuning_starts_from_the_codes(rank, pretrained, text, tmp_path, capsys):
    options = f"model.name={pretrained / 'mixtral'}", f"data.path={text}", f"model.lora.rank={rank}"
    summary = moe_train(run := tmp_path / "run", *RUN, *options, "model.quantize=int4")
    start = rounded(pretrained / "mixtral", tmp_path / "rounded", "int4")
    assert summary["world_size"] == 2
    assert summary["val_loss"] + 0.1 < summary["initial_val_loss"] == val_loss_of(start)
    assert formats_used(capsys, run) == {"int4"}
    assert generated(capsys, run) == generated(capsys, run / "model", "--quantize", "int4")
    if rank == "null":
        assert summary["val_loss"] == val_loss_of(run / "model")


@pytest.mark.slow
def test_an_upcycled_model_is_saved_with_its_adapters_merged(pretrained, text, tmp_path):
    options = f"model.name={pretrained / 'llama'}", f"data.path={text}", "model.lora.rank=2"
    summary = moe_train(tmp_path, *RUN, *options, "model.quantize=nf4", "trainer.devices=1")
    assert summary["initial_val_loss"] > summary["val_loss"] == val_loss_of(tmp_path / "model")


def test_generating_from_a_folder(pretrained, tmp_path, capsys):
    source, option = pretrained / "mixtral", ("--quantize", "mxfp4")
    assert formats_used(capsys, source, *option) == {"mxfp4"}
    same = rounded(source, tmp_path / "rounded", "mxfp4")
    assert generated(capsys, source, *option) == generated(capsys, same)
    with pytest.raises(SystemExit):
        generated(capsys, pretrained / "llama", *option)


def test_generating_from_a_checkpoint_of_lm(capsys):
    assert formats_used(capsys, SAMPLES / "lm-v1.ckpt", "--quantize", "fp8") == {"fp8"}


def test_the_layer_s_benchmark(monkeypatch, capsys):
    monkeypatch.setattr(compare, "warm_allocator", lambda: False)
    options = "--shapes tiny --dtypes float32 --rounds 1 --modes inference training --quantize int4"
    cli.main(["bench", *options.split()])
    shown = capsys.readouterr().out
    assert shown.count("experts in int4") == shown.count("dequantised") == 2


@pytest.mark.slow
def test_a_model_s_perplexity(tokenizer_folder, tmp_path):
    from moe_recipes.bench import formats
    from tests.huggingface.models import tiny

    source = shutil.copytree(tokenizer_folder, tmp_path / "model")
    tiny("mixtral", vocab_size=288, output_router_logits=False).save_pretrained(source)
    ids = torch.tensor(PretrainedTokenizer(str(source)).encode([TEXT])[0][:1024]).view(2, 512)
    figures = formats.measure(str(source), "int4", "float32", ids.device, 1, 1, ids[:1], ids)
    logits = load(rounded(source, tmp_path / "rounded", "int4"))[0](ids).logits[:, 256:-1]
    loss = F.cross_entropy(logits.flatten(0, 1), ids[:, 257:].flatten())
    assert figures.perplexity == pytest.approx(math.exp(loss.item()), rel=1e-3)


def test_a_model_that_is_stored_quantised_trains_in_full_and_is_exported(tmp_path):
    from moe_integrations.huggingface import upcycle
    from moe_recipes.export.upcycled import as_stock
    from moe_recipes.finetune import config, model
    from tests.huggingface.models import tiny

    quantize_experts(coded := upcycle(tiny("llama", None), 4), "int8")
    coded.save_pretrained(tmp_path)
    options = config.ModelConfig(str(tmp_path), None, None)
    loaded = model.load_model(options, *model.read_config(options, 1), {})
    assert all(parameter.requires_grad for parameter in loaded.parameters())
    exported = as_stock(tmp_path)
    assert not hasattr(exported.config, "quantization_config")
    experts = exported.model.layers[0].mlp.experts, loaded.model.layers[0].mlp.experts
    assert torch.equal(experts[0].down_proj, experts[1].w_out)
