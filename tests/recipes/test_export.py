"""`moe export`. The exported models are loaded by a process that cannot import this project."""

import subprocess
import sys

import pytest
import torch

pytest.importorskip("transformers", "5.27")

import transformers

from moe_integrations.huggingface import upcycle
from moe_recipes import cli
from moe_recipes.lm.model import Decoder
from moe_recipes.train import compose_recipe
from moe_recipes.training.checkpoint import KEY, describe
from tests.recipes.runs import SAMPLES, TEXT, TINY, moe_train

SIZES = ["model.dim=16", "model.layers=2", "model.hidden_dim=8", "model.num_experts=4"]
EVERYTHING = ["model.kv_heads=2", "model.shared_hidden_dim=12", "model.dense_layers=1"]
LM = {
    "Mixtral": ["model.kv_heads=1", "router=capacity"],
    "Qwen2Moe": EVERYTHING,
    "Qwen2Moe, one expert": ["model.top_k=1"],
    "Glm4Moe": [*EVERYTHING, "router=sigmoid"],
    "Glm4Moe, no bias": ["router.scores=sigmoid", "router.normalize=false"],
    "Llama": ["model.num_experts=0"],
}
UPCYCLED = {"Llama": "Mixtral", "Mistral": "Mixtral", "Qwen2": "Qwen2Moe", "Qwen3": "Qwen3Moe"}
TOKENS = torch.tensor([list(TEXT.encode()[:40])])
STOCK = """
import sys, torch
sys.modules.update(moe_integrations=None, moe_backends=None, moe_recipes=None)
from pathlib import Path
from transformers import AutoModelForCausalLM
results, tokens = {}, torch.load(Path(sys.argv[1], "tokens.pt"))
for folder in Path(sys.argv[1], "exported").iterdir():
    model, found = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values()), (folder, found)
    results[folder.name] = type(model).__name__, model(tokens).logits.detach()
torch.save(results, Path(sys.argv[1], "results.pt"))
"""


def shaken(model):
    """Then no norm is 1, no bias 0, and no two experts alike."""
    for tensor in model.state_dict().values():
        tensor.add_(0.1 * torch.randn_like(tensor))
    return model.eval()


def saved_lm(path, *overrides):
    config = compose_recipe([*SIZES, *overrides])
    decoder = shaken(Decoder(config.model, config.router, 256))
    state = decoder.state_dict(prefix="decoder.")
    torch.save({KEY: describe(config) | {"tokenizer": {}}, "state_dict": state}, path)
    return decoder


def saved_upcycled(folder, family, **options):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    options |= {"sliding_window": 4} if family == "Llama" else {}  # Llama ignores it.
    config = getattr(transformers, f"{family}Config")(vocab_size=256, **sizes, **heads, **options)
    model = shaken(upcycle(transformers.AutoModelForCausalLM.from_config(config), 4))
    model.save_pretrained(folder)
    return model


def export(source, output):
    cli.main(["export", str(source), str(output)])


def test_stock_transformers_gives_the_same_logits(tmp_path):
    expected = {}
    for name, overrides in LM.items():
        expected[name] = name.partition(",")[0], saved_lm(tmp_path / name, *overrides)(TOKENS)
    for family, sibling in UPCYCLED.items():
        options = {"sliding_window": 7} if family == "Mistral" else {"tie_word_embeddings": True}
        model = saved_upcycled(tmp_path / f"upcycled {family}", family, **options)
        expected[f"upcycled {family}"] = sibling, model(TOKENS).logits
    for name in expected:
        export(tmp_path / name, tmp_path / "exported" / name)
    torch.save(TOKENS, tmp_path / "tokens.pt")
    subprocess.run([sys.executable, "-c", STOCK, tmp_path], check=True)
    results = torch.load(tmp_path / "results.pt")
    for name, (family, logits) in expected.items():
        assert results[name][0] == f"{family}ForCausalLM"
        torch.testing.assert_close(results[name][1], logits, atol=1e-4, rtol=0, msg=name)


def test_the_byte_tokenizer_goes_along(tmp_path):
    saved_lm(tmp_path / "run.ckpt")
    export(tmp_path / "run.ckpt", tmp_path / "out")
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(tmp_path / "out"), TEXT + " \t😀 ."
    assert tokenizer(text)["input_ids"] == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text


@pytest.mark.slow
def test_a_sharded_run_with_its_own_tokenizer(text, tokenizer_folder, tmp_path):
    options = [f"data.path={text}", f"data.tokenizer={tokenizer_folder}", "data.context=8"]
    options += ["trainer.max_steps=1", "trainer.sharded_checkpoint=true"]
    moe_train(tmp_path / "run", *TINY, *options)
    export(tmp_path / "run", tmp_path / "out")
    ours, theirs = map(
        transformers.AutoTokenizer.from_pretrained, (tmp_path / "out", tokenizer_folder)
    )
    assert ours(TEXT)["input_ids"] == theirs(TEXT)["input_ids"]


def test_what_no_stock_class_has_is_refused_by_its_option(tmp_path):
    def refused(source, message, output=tmp_path / "out"):
        with pytest.raises(SystemExit, match=message):
            export(source, output)
        assert not (tmp_path / "out").exists()

    refused(SAMPLES / "lm-v1.ckpt", "model.norm=layer")
    for option in ("router.cosine_dim=4", "router.bias_rate=0.1", "router.capacity_factor=1"):
        saved_lm(tmp_path / "run.ckpt", option)
        refused(tmp_path / "run.ckpt", option.partition("=")[0])
    saved_upcycled(tmp_path / "biased", "Llama", attention_bias=True)
    refused(tmp_path / "biased", "attention_bias, which Mixtral lacks")
    refused(tmp_path / "biased", "is not an empty folder", tmp_path)
    refused(tmp_path / "nothing", "there is no checkpoint")
