"""`moe-train recipe=translation`."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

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


def test_it_stops_resumes_and_goes_from_text_to_bleu_on_two_ranks(fairseq, text, tmp_path):
    data, folder = tmp_path / "Tom's up-lo", tmp_path / "a: Tom's run"
    shutil.copytree(text, data)
    command = [BIN / "moe-train", "recipe=translation", f'data.path="{data}"']
    command += ["model.dim=16", "model.layers=1", "model.ffn_dim=16", "model.num_experts=4"]
    command += ["trainer.max_epochs=900", "trainer.flags=[--log-interval,1,--save-interval,999]"]
    advice = interrupted(*command, f'output_dir="{folder}"').partition("the same command with ")[2]
    step = load(folder / "checkpoints")["optimizer_history"][-1]["num_updates"]
    output = launch(*map(Path, command), advice, f"trainer.max_steps={step + 1}")
    assert "From up to lo: 60 pairs" in output
    assert re.findall(r"^step (\d+)", output, re.M) == [str(step + 1)]
    summary = json.loads((folder / "summary.json").read_text())
    assert (summary["steps"], summary["world_size"]) == (step + 1, 2)
    assert 0 <= summary["bleu"] <= 100
    assert 0 < summary["val_loss"] < 20
    record = json.loads((folder / "record.json").read_text())
    assert record["validation"][-1] == [step + 1, summary["val_loss"]]
    assert (folder / "translations.txt").read_text().count("\n") == 4
    experts = load(folder / "checkpoints" / "last.ckpt")["model"]
    assert experts["decoder.layers.0.moe_layer.experts.w_in"].shape == (4, 8, 16)


def test_it_leaves_a_folders_own_data_alone(fairseq, text, tmp_path):
    (tmp_path / "data-bin").mkdir()
    paths = f"data.path={text} output_dir={tmp_path}"
    assert "holds a run's data-bin" in launch(
        BIN / "moe-train", "recipe=translation", paths, fails=True
    )
    assert [path.name for path in tmp_path.iterdir()] == ["data-bin"]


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
