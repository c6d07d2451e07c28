"""`moe-train recipe=finetune`, on tiny random models, against stock transformers."""

import json
import re
import shutil

import pytest
import torch
from torch.nn import functional as F

from moe_recipes import cli
from moe_recipes.corpus.tokenizer import PretrainedTokenizer
from moe_recipes.training.preferences import preferred_tokens
from tests.recipes.runs import TEXT, command, moe_train, refusal, signalling

transformers = pytest.importorskip("transformers")
pytest.importorskip("moe_integrations.huggingface")  # It registers the upcycled types.

SIZES = {"vocab_size": 288, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 64}
SIZES |= {"tie_word_embeddings": True, "initializer_range": 0.3}
MORE = {"llama": {}, "mixtral": {"num_local_experts": 4, "router_aux_loss_coef": 0.1}, "gemma": {}}
RUN = ["recipe=finetune", "data.context=16", "trainer.max_steps=4", "optimizer.lr=0.02"]
RUN += ["optimizer.warmup_steps=0", "trainer.log_every=1", "logger=csv"]


@pytest.fixture(scope="module")
def models(tmp_path_factory, tokenizer_folder):
    folder = tmp_path_factory.mktemp("models")
    for kind, more in MORE.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **SIZES, **more)
        shutil.copytree(tokenizer_folder, folder / kind)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / kind)
    return folder


def load(folder):
    kinds = transformers.AutoModelForCausalLM, transformers.AutoTokenizer
    return [kind.from_pretrained(folder) for kind in kinds]


@torch.no_grad()
def val_loss_of(folder):
    model, tokenizer = load(folder)
    tokens = torch.tensor(tokenizer.encode(TEXT, add_special_tokens=False))
    held_out = tokens[-(len(tokens) // 10) :]
    logits = torch.cat([model(window[None]).logits[0] for window in held_out[:-1].split(16)])
    return pytest.approx(F.cross_entropy(logits, held_out[1:]).item(), abs=1e-4)


def check_record(run, start):
    """It has every assignment of both ranks, and the preferences of stock transformers' routers."""
    record = json.loads((run / "record.json").read_text())
    counts = torch.tensor([window["counts"] for window in record["windows"]])
    assert counts.shape == (4, 2, 4)
    assert (counts.sum(2) == 8 * 16 * 2).all()
    assert [step for step, _ in record["validation"]] == [0, 4]
    if start.name == "mixtral":
        model, tokenizer = load(run / "model")
        tokens = torch.tensor(tokenizer.encode(TEXT, add_special_tokens=False))
        own = tokens[-(len(tokens) // 10) : -1].split(16)[::2]  # Rank 0's.
        logits = [model(w[None], output_router_logits=True).router_logits[1] for w in own]
        ids = torch.cat(logits).topk(2).indices
        expected = preferred_tokens(torch.cat(own), ids, 4, PretrainedTokenizer(str(start)).label)
        assert any(expected)
        assert record["preferences"][1] == json.loads(json.dumps(expected))


@pytest.mark.slow_except("mixtral")
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_it_starts_as_the_model_learns_and_leaves_a_folder(kind, models, text, tmp_path, capsys):
    options = [*RUN, f"model.name={models / kind}", f"data.path={text}"]
    summary = moe_train(run := tmp_path / "run", *options)
    assert summary["world_size"] == 2
    assert summary["initial_val_loss"] == val_loss_of(models / kind)
    assert summary["initial_val_loss"] - 0.1 > summary["val_loss"] == val_loss_of(run / "model")
    assert "aux_loss" in (run / "logs/version_0/metrics.csv").read_text()
    check_record(run, models / kind)

    model, tokenizer = load(run / "model")
    assert model.config.model_type == {"llama": "upcycled_llama"}.get(kind, kind)
    prompt = tokenizer("Er aß", add_special_tokens=False, return_tensors="pt").input_ids
    expected = model.generate(prompt, max_new_tokens=6, eos_token_id=None, use_cache=False)
    cli.main(["generate", str(run), "--prompt", "Er aß", "--length", "6", "--temperature", "0"])
    assert capsys.readouterr().out == tokenizer.decode(expected[0]) + "\n"

    stopped = command(*options, f"output_dir={tmp_path / 'b'}", signalling("SIGTERM", "group", 2))
    assert "stopped at step 2" in stopped.errors
    resumed = moe_train(tmp_path / "b", *options, f"resume={tmp_path / 'b'}", "trainer.devices=1")
    assert resumed["val_loss"] == pytest.approx(summary["val_loss"], abs=1e-4)

    again = moe_train(tmp_path / "c", *options, f"model.name={run / 'model'}", "layout=fsdp")
    assert again["initial_val_loss"] == pytest.approx(summary["val_loss"], abs=1e-4)
    assert again["val_loss"] == val_loss_of(tmp_path / "c" / "model")


@pytest.mark.slow_except("-model.name")
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("", "model.name"),
        ("model.name=.", "model.name is '.'"),
        ("model.name=gemma", "upcycle takes a dense model of type"),
        ("model.name=mixtral model.top_k=1", "model.top_k is set, but the model is sparse"),
        ("model.name=llama model.top_k=5", "top_k is 5"),
        ("model.name=llama data.context=65", "at most 64"),
    ],
)
def test_bad_input_gets_one_line(overrides, message, models):
    assert re.search(message, refusal(*RUN, *overrides.split(), cwd=models))
