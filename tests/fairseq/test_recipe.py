"""`moe-train recipe=translation`."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from moe_recipes import cli
from moe_recipes.folder import outputs_in
from moe_recipes.translation.config import DataConfig
from moe_recipes.translation.corpus import read_corpus
from tests.fairseq.commands import BIN, launch, load

LINES = {"de": ["Größe zählt.", "Der Bär aß Äpfel."] * 20, "en": ["Size counts.", "It ate."] * 20}


def interrupted(*command):
    """The last line of a command that gets Ctrl-C after its first step."""
    variables = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=variables, start_new_session=True, **pipes) as process:
        try:
            assert any(line.startswith("step") for line in process.stdout)
            os.killpg(process.pid, signal.SIGINT)
            return process.stdout.read().splitlines()[-1]
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.slow
def test_it_stops_resumes_and_goes_from_text_to_bleu_on_two_ranks(fairseq, text, tmp_path):
    data, folder = tmp_path / "Tom's up-lo", tmp_path / "a: Tom's run"
    shutil.copytree(text, data)
    command = [BIN / "moe-train", "recipe=translation", f'data.path="{data}"']
    command += ["model.dim=16", "model.layers=1", "model.ffn_dim=16", "model.num_experts=4"]
    command += ["trainer.max_epochs=900", "trainer.flags=[--log-interval,1,--save-interval,999]"]
    advice = interrupted(*command, f'output_dir="{folder}"').partition("the same command with ")[2]
    step = load(folder / "checkpoints")["optimizer_history"][-1]["num_updates"]
    output = launch(*map(Path, command), advice, f"trainer.max_steps={step + 3}")
    assert "From up to lo: 60 pairs" in output
    assert re.findall(r"^step (\d+)", output, re.M) == [str(step + n) for n in (1, 2, 3)]
    summary = json.loads((folder / "summary.json").read_text())
    assert (summary["steps"], summary["world_size"]) == (step + 3, 2)
    assert 0 <= summary["bleu"] <= 100
    assert 0 < summary["val_loss"] < 20
    record = json.loads((folder / "record.json").read_text())
    assert record["validation"][-1] == [step + 3, summary["val_loss"]]
    assert record["layers"] == ["encoder.layers.0.moe_layer", "decoder.layers.0.moe_layer"]
    for window in record["windows"]:  # Each target token takes two of the decoder's experts.
        assert sum(window["counts"][1]) == sum(window["by_rank"][1]) == 2 * window["tokens"]
    assert record["windows"]
    assert record["expert_parallel"] == 2
    cli.main(["report", str(folder), "--output", str(page := tmp_path / "report.html")])
    assert "Load by rank over time" in page.read_text("utf-8")
    assert (folder / "translations.txt").read_text().count("\n") == 4
    experts = load(folder / "checkpoints" / "last.ckpt")["model"]
    assert experts["decoder.layers.0.moe_layer.experts.w_in"].shape == (4, 8, 16)
    cli.main(["checkpoint", "merge", str(folder), str(merged := tmp_path / "model.safetensors")])
    torch.testing.assert_close(load_file(merged), dict(experts))
    others = {path for path in folder.rglob("*") if path.is_file()} - set(outputs_in(folder))
    assert [path.name for path in others] == [".moe-train.lock"]


@pytest.mark.slow
def test_a_run_that_diverges_stops_before_it_saves(fairseq, text, tmp_path):
    options = f"data.path={text} output_dir={tmp_path} trainer.devices=1 optimizer.lr=1e12"
    sizes = "model.dim=16 model.layers=1 model.ffn_dim=16 optimizer.warmup_steps=1"
    output = launch(BIN / "moe-train", "recipe=translation", options, sizes, fails=True)
    assert "moe-train: the run diverged: the validation loss is nan" in output
    assert not list(tmp_path.glob("checkpoints/*"))


@pytest.mark.slow
def test_it_leaves_a_folders_own_data_alone(fairseq, text, tmp_path):
    (own := tmp_path / "data-bin" / "dict.src.txt").parent.mkdir()
    own.write_text("mine 1")
    options = f"data.path={text} output_dir={tmp_path} overwrite=true"
    output = launch(BIN / "moe-train", "recipe=translation", options, fails=True)
    assert "dict.src.txt' is not known to be a run's" in output
    assert list(tmp_path.rglob("*")) == [own.parent, own]


def corpus(folder, encoding="utf-8", newline="\n", end="\n", case=str.lower, lines=LINES):
    folder.mkdir()
    for language, sentences in lines.items():
        path = folder / f"train.{case(language)}"
        path.write_text("\n".join(sentences) + end, encoding, newline=newline)
    return read_corpus(DataConfig(str(folder), None, None))


@pytest.mark.parametrize(
    "saved",
    [
        {"encoding": "utf-8-sig"},
        {"encoding": "utf-16", "newline": "\r\n"},
        {"encoding": "cp1252", "case": str.upper},
        {"newline": "\r"},
        {
            "lines": {
                "de": ["Größe\rzählt.", *LINES["de"][1:]],
                "en": [*LINES["en"][:-1], "It\rate."],
            }
        },
        {"end": ""},
        {"end": "\n\n\n"},
    ],
)
def test_text_as_people_save_it_is_the_clean_text(tmp_path, saved):
    source, target, splits = clean = corpus(tmp_path / "clean")
    assert (source, target, *map(len, splits.values())) == ("de", "en", 37, 2, 1)
    assert corpus(tmp_path / "saved", **saved) == clean


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (LINES | {"en": LINES["en"][1:]}, "train.de' has 40 lines and .*train.en' has 39"),
        (LINES | {"fr": []}, "give data.source and data.target"),
        ({"de": [""], "en": [""]}, "no pair of sentences"),
        ({"de": ["Ja."], "en": ["Yes."]}, "has no valid.de"),
    ],
)
def test_bad_text_is_named(tmp_path, lines, message):
    with pytest.raises(ValueError, match=message):
        corpus(tmp_path / "bad", lines=lines)


def test_a_given_encoding_is_taken(tmp_path):
    for language in ("pl", "cs"):
        (tmp_path / f"train.{language}").write_text("Był późny wieczór.\n" * 40, "cp1250")
    splits = read_corpus(DataConfig(str(tmp_path), None, None, encoding="cp1250"))[2]
    assert splits["train"][0] == ("Był późny wieczór.",) * 2
