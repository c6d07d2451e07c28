"""`moe-train` and `moe`, as a user runs them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import moe_backends
from moe_recipes import cli, train
from moe_recipes.lm import data
from moe_recipes.lm.checkpoint import load_decoder
from moe_recipes.text import MAX_FILE_BYTES

SAMPLE = Path(__file__).parents[1] / "samples" / "lm-v1.ckpt"
TINY = [
    "model.dim=8",
    "model.heads=1",
    "model.layers=1",
    "model.hidden_dim=4",
    "model.num_experts=2",
]
TEXT = "Größe zählt nicht, sagte der Bär.\nEr aß Äpfel für zwölf Euro.\n" * 40


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "my text.TXT"
    path.write_text(TEXT, encoding="utf-8")
    return path


def moe_train(text, folder, *overrides):
    command = [
        Path(sys.executable).with_name("moe-train"),
        f"data.path={text}",
        f"output_dir={folder}",
    ]
    done = subprocess.run(
        [*command, *TINY, *overrides], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "summary.json").read_text()), done.stdout


def test_a_run_repeats_resumes_and_equals_one_process(text, tmp_path, capsys):
    steps = ["trainer.max_steps=6", "trainer.checkpoint_every=4"]
    summary, output = moe_train(text, tmp_path / "a", *steps)
    assert (summary["steps"], summary["world_size"]) == (6, 2)
    assert summary["tokens_per_second"] > 0
    assert f"val_loss {summary['val_loss']:.4f}" in output
    assert moe_train(text, tmp_path / "b", *steps)[0]["val_loss"] == summary["val_loss"]

    # The warm-up does not depend on max_steps, so this is the same run, stopped.
    moe_train(text, tmp_path / "c", "trainer.max_steps=1")
    resume = f"resume={tmp_path / 'c/checkpoints/last.ckpt'}"
    resumed, _ = moe_train(text, tmp_path / "c", *steps, resume, "trainer.devices=1")
    assert (resumed["steps"], resumed["world_size"]) == (6, 1)
    assert resumed["val_loss"] == pytest.approx(summary["val_loss"], abs=1e-5)

    decoder, context = load_decoder(tmp_path / "a")
    held_out = torch.tensor(list(TEXT.encode()))[-(len(TEXT.encode()) // 10) :]
    logits = torch.cat([decoder(window[None])[0] for window in held_out[:-1].split(context)])
    assert F.cross_entropy(logits, held_out[1:]).item() == pytest.approx(
        summary["val_loss"], abs=1e-5
    )

    cli.main(["generate", str(tmp_path / "a/checkpoints/last.ckpt")])
    assert output.endswith(capsys.readouterr().out)


def test_the_first_checkpoint_format_opens(text, tmp_path, capsys):
    cli.main(["generate", str(SAMPLE), "--prompt", "the", "--length", "9", "--temperature", "0"])
    assert capsys.readouterr().out == "the the the \n"
    summary, _ = moe_train(
        text, tmp_path, f"resume={SAMPLE}", "trainer.max_steps=202", "trainer.devices=1"
    )
    assert summary["steps"] == 202


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_as_people_save_it(encoding, newline, tmp_path):
    (path := tmp_path / "text").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert data.read_text(str(path)) == TEXT


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.path=missing.txt", "'missing.txt', but there is no such file"),
        ("data.path=empty.txt", "'empty.txt' is empty"),
        ("data.path=short.txt", "too short: it has 5 bytes.*at least 650"),
        ("data.path=binary.txt", "is not text"),
        ("data.path=huge.txt", "the limit is"),
        ("data.path=a (1).txt", r"data.path='a \(1\).txt'"),
        ("data.paht=x", "data.paht"),
        ("+data.paht=x", "paht"),
        ("recipe=speech", "recipe/speech"),
        ("trainer.max_steps=many", "many"),
        ("trainer.devices=0", "trainer.devices is 0"),
        ("trainer.precision=7", "7"),
        ("model.top_k=9", "top_k is 9"),
        ("model.heads=5", "model.heads"),
        ("model.backend=tpu", "backend is 'tpu'"),
        ("resume=short.txt", "not a checkpoint"),
        (f"resume={SAMPLE}", "model.dim is 96, but the checkpoint to resume has 8"),
        ("output_dir=old", "holds a run"),
    ],
)
def test_bad_input_gets_one_line(override, message, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.delattr("lightning.pytorch.Trainer.fit")  # It would start pytest again as rank 1.
    files = {"empty.txt": b"", "short.txt": b"hello", "binary.txt": bytes(range(256)) * 9}
    for name, content in (files | {"old/checkpoints/last.ckpt": b""}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)
    with open("huge.txt", "wb") as huge:
        huge.truncate(MAX_FILE_BYTES + 1)
    monkeypatch.setattr(sys, "argv", ["moe-train", override])
    with pytest.raises(SystemExit, match=f"^moe-train: .*{message}") as stopped:
        train.main()
    assert "\n" not in stopped.value.code
    assert capfd.readouterr().err == ""


def test_generate_refuses_what_is_not_its_checkpoint(tmp_path):
    saved = torch.load(SAMPLE, weights_only=True)
    saved["moe_recipe"]["version"] = 2
    cases = {"has format 2": saved, "not a checkpoint": {"a": 1}, "is damaged": {"code": print}}
    for message, content in cases.items():
        torch.save(content, tmp_path / "x.ckpt")
        with pytest.raises(SystemExit, match=message):
            cli.main(["generate", str(tmp_path / "x.ckpt")])


def test_doctor_names_the_backend_in_use(capsys):
    cli.main(["doctor", "--quick"])
    lines = capsys.readouterr().out.splitlines()
    (in_use,) = (line for line in lines if "in use" in line)
    assert in_use.split()[0] == moe_backends.select("cpu").name
    assert any("cpu-avx2" in line for line in lines)
