"""`moe report MODEL --text FILE`."""

import shutil

import pytest
import torch

from moe_recipes import cli
from moe_recipes.survey import survey
from tests.recipes.runs import TEXT

transformers = pytest.importorskip("transformers", "5.27")


def saved(kind, tokenizer_folder, folder):
    from tests.huggingface.models import tiny

    model = tiny(kind, None, vocab_size=288, max_position_embeddings=64)
    model.save_pretrained(shutil.copytree(tokenizer_folder, folder))
    return model


def test_the_load_is_that_of_the_stock_routers(text, tokenizer_folder, tmp_path):
    model = saved("mixtral", tokenizer_folder, tmp_path / "model")
    tokens = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)(TEXT)["input_ids"]
    logits = model(torch.tensor(tokens[:128]).view(2, 64)).router_logits
    expected = [layer.topk(2).indices.flatten().bincount(minlength=4).tolist() for layer in logits]
    assert survey(str(tmp_path / "model"), text, 128).ending.counts.tolist() == expected


def test_the_page_has_the_load_and_the_preferences(text, tokenizer_folder, tmp_path, monkeypatch):
    saved("mixtral", tokenizer_folder, tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    cli.main(["report", "model", "--text", str(text), "--tokens", "2000"])
    page = (tmp_path / "report.html").read_text("utf-8")
    assert page.count('<div class="chart"') == 1
    assert "model.layers.1.mlp.experts" in page
    assert '<code style="--share' in page


def test_bad_input_gets_one_line(text, tokenizer_folder, tmp_path, monkeypatch):
    saved("llama", tokenizer_folder, tmp_path / "dense")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    for arguments, message in [
        (["--text", str(text)], "has no experts"),
        (["--text", "absent.txt"], "absent.txt"),
        (["--text", "empty.txt"], "empty.txt"),
        (["--tokens", "5"], "counts those of --text"),
        ([], "for a pretrained model --text"),
    ]:
        with pytest.raises(SystemExit, match=message):
            cli.main(["report", "dense", *arguments])
    assert not (tmp_path / "report.html").exists()
