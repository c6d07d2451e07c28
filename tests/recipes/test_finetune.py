"""`moe-train recipe=finetune`, on tiny random models, against stock transformers."""

import json
import re

import pytest
import torch

from moe_recipes import cli
from moe_recipes.corpus.tokenizer import PretrainedTokenizer
from moe_recipes.training.preferences import preferred_tokens
from tests.recipes.pretrained import RUN, load, val_loss_of
from tests.recipes.runs import TEXT, command, moe_train, refusal, signalling

transformers = pytest.importorskip("transformers")
pytest.importorskip("moe_integrations.huggingface")  # It registers the upcycled types.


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
def test_it_starts_as_the_model_learns_and_leaves_a_folder(
    kind, pretrained, text, tmp_path, capsys
):
    options = [*RUN, f"model.name={pretrained / kind}", f"data.path={text}"]
    summary = moe_train(run := tmp_path / "run", *options)
    assert summary["world_size"] == 2
    assert summary["initial_val_loss"] == val_loss_of(pretrained / kind)
    assert summary["initial_val_loss"] - 0.1 > summary["val_loss"] == val_loss_of(run / "model")
    assert "aux_loss" in (run / "logs/version_0/metrics.csv").read_text()
    check_record(run, pretrained / kind)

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
def test_bad_input_gets_one_line(overrides, message, pretrained):
    assert re.search(message, refusal(*RUN, *overrides.split(), cwd=pretrained))
