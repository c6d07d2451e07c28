"""What a run is good for once it has stopped: resuming, a second stage, and evaluation."""

import csv
import json
import shutil

import pytest
import torch
from torch.nn import functional as F

from moe_recipes import cli
from moe_recipes.config import override
from moe_recipes.folder import check_folder, claim_folder
from moe_recipes.lm.predictor import load_decoder
from moe_recipes.train import compose_recipe
from moe_recipes.training import earlier_run
from moe_recipes.training.checkpoint import describe, last_checkpoint, read
from moe_recipes.training.optimizer import rate
from tests.recipes.runs import SAMPLES, TEXT, TINY, command, moe_train, refusal

MODEL = ["model.dim=8", "model.heads=2", "model.kv_heads=1", "model.layers=2", "model.hidden_dim=4"]
MODEL += ["model.num_experts=4", "model.dense_layers=1", "model.shared_hidden_dim=4"]
RUN = [*MODEL, "data.context=8", "data.batch_size=4", "optimizer=muon", "optimizer.warmup_steps=0"]
RUN += ["optimizer.betas=[0.8,0.9]", "optimizer.schedule=wsd", "trainer.max_steps=6"]
RUN += ["trainer.validate_every=1", "trainer.log_every=1", "trainer.checkpoint_every=2"]
RUN += ["trainer.keep_checkpoints=2", "trainer.keep_best=true", "optimizer.lr=0.5", "logger=csv"]


@pytest.fixture(scope="module")
def run(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, moe_train(folder, *RUN, f"data.path={text}")


def logged(folder, name):
    with open(folder / "logs/version_0/metrics.csv") as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


def evaluated(capsys, *arguments):
    capsys.readouterr()
    cli.main(["eval", *map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


def test_the_last_two_checkpoints_and_the_best_stay(run, capsys):
    names = sorted(path.name for path in (run[0] / "checkpoints").iterdir())
    assert names == ["best.ckpt", "last.ckpt", "step-4.ckpt", "step-6.ckpt"]
    best = evaluated(capsys, run[0] / "checkpoints/best.ckpt")
    assert best == {"val_loss": pytest.approx(min(logged(run[0], "val_loss")), abs=1e-5)}


def test_the_loggers_get_the_norm_the_routing_and_the_passes_over_the_data(run):
    assert len(logged(run[0], "grad_norm")) == 6
    assert all(1 <= load <= 2 for load in logged(run[0], "routing/decoder.blocks.1.moe/max_load"))
    trained_on = len(TEXT.encode()) - len(TEXT.encode()) // 10
    assert logged(run[0], "epoch")[-2:] == pytest.approx([6 * 4 * 8 / trained_on] * 2)


def test_resume_alone_goes_on_in_place_to_the_same_end(run, tmp_path):
    folder = shutil.copytree(run[0], tmp_path / "copy")
    (folder / "checkpoints/step-4.ckpt").replace(last_checkpoint(folder))
    (folder / "summary.json").unlink()
    outcome = command(f"resume={folder}", cwd=tmp_path)
    assert outcome.code == 0, outcome.errors
    assert json.loads((folder / "summary.json").read_text())["val_loss"] == run[1]["val_loss"]


def test_what_the_command_gives_wins_over_the_checkpoint(run):
    config = compose_recipe([f"resume={run[0]}", "data.batch_size=32", "output_dir=elsewhere"])
    assert (config.data.batch_size, config.data.context, config.output_dir) == (32, 8, "elsewhere")
    assert compose_recipe([f"resume={run[0]}"]).output_dir != str(run[0])  # It is finished.
    assert compose_recipe([f"resume={run[0]}", "trainer.max_steps=9"]).output_dir == str(run[0])
    assert compose_recipe([f"resume={run[0]}", "optimizer=adamw"]).optimizer.name == "AdamW"
    assert (
        compose_recipe([f"resume={SAMPLES / 'lm-v1.ckpt'}", "model=laptop"]).model.norm == "layer"
    )


def test_relative_data_is_found_from_another_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved = describe(compose_recipe(["data.path=[a.txt,'hf:b']"])) | {"step": 1, "is_run": True}
    monkeypatch.setattr(earlier_run, "_read", lambda path: path and saved)
    assert compose_recipe(["resume=run"]).data.path == ["a.txt", "hf:b"]
    monkeypatch.chdir(tmp_path.parent)
    assert compose_recipe(["resume=run"]).data.path == [str(tmp_path / "a.txt"), "hf:b"]


def test_only_a_run_that_keeps_checkpoints_owns_their_names(run, tmp_path):
    folder = shutil.copytree(run[0], tmp_path / "copy")
    best, options = folder / "checkpoints/best.ckpt", [f"output_dir={folder}", "overwrite=true"]
    with claim_folder(compose_recipe(options), None):
        assert not best.exists()
    best.write_text("mine")
    with claim_folder(compose_recipe(options), None):
        assert best.read_text() == "mine"
    for resume in (None, last_checkpoint(folder)):
        with pytest.raises(ValueError, match="would write over it"):
            check_folder(compose_recipe([*options, "trainer.keep_best=true"]), resume)


def test_init_from_starts_at_step_0_with_the_weights_and_the_options(run, tmp_path):
    summary = moe_train(tmp_path, f"init_from={run[0]}", "trainer.max_steps=1", "optimizer.lr=1e-9")
    assert summary["val_loss"] == pytest.approx(run[1]["val_loss"], abs=1e-5)
    assert (summary["steps"], summary["config"]["optimizer"]["name"]) == (1, "Muon")


@pytest.mark.slow
def test_init_from_names_what_does_not_fit(run, tmp_path):
    options = f"init_from={run[0]}", f"output_dir={tmp_path}"
    assert "model.dim is 16, but the checkpoint of init_from" in refusal(*options, "model.dim=16")
    assert "do not fit the model" in refusal(*options, "router=cosine")


def test_eval_on_the_runs_own_split_and_on_other_text(run, tmp_path, capsys):
    assert evaluated(capsys, run[0]) == {"val_loss": pytest.approx(run[1]["val_loss"], abs=1e-5)}
    (other := tmp_path / "other.txt").write_text("Something else.")
    decoder, tokens = load_decoder(read(last_checkpoint(run[0])), 256), [*other.read_bytes()]
    inputs, targets = torch.tensor(tokens[:-1]), torch.tensor(tokens[1:])
    logits = torch.cat([decoder(window[None])[0] for window in inputs.split(8)])
    expected = pytest.approx(F.cross_entropy(logits, targets).item(), abs=1e-5)
    assert evaluated(capsys, run[0], "--text", other) == {"val_loss": expected}


@pytest.mark.slow
@pytest.mark.parametrize(
    "option", ["trainer.activation_checkpointing=true", "trainer.compile=true"]
)
def test_recomputing_and_compiling_keep_the_loss(option, text, tmp_path):
    options = [*TINY, f"data.path={text}", "trainer.max_steps=3", "logger=none"]
    plain, changed = (
        moe_train(tmp_path / "a", *options),
        moe_train(tmp_path / "b", *options, option),
    )
    assert changed["val_loss"] == pytest.approx(plain["val_loss"], abs=1e-5)


def test_the_rate_warms_up_stays_and_decays():
    options = ["optimizer.schedule=wsd", "optimizer.warmup_steps=1", "optimizer.decay_fraction=0.5"]
    config = compose_recipe([*options, "trainer.max_steps=8"])
    assert [rate(config, step) for step in range(8)] == [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize("path", ["a b's (1).txt", "ü\\", "a\\'b"])
def test_a_path_passes_through_an_override(path):
    assert compose_recipe([override("data.path", path)]).data.path == path


def test_lightnings_name_for_the_precision_points_to_ours():
    assert "accelerator.precision" in refusal("trainer.precision=bf16-mixed")


def test_the_second_checkpoint_format_opens(capsys):
    assert evaluated(capsys, SAMPLES / "lm-v2.ckpt")["val_loss"] < 4  # Untrained, it is 5.5.


@pytest.mark.parametrize(("limit", "steps"), [("", 250), ("epochs=3", 750), ("max_steps=500", 500)])
def test_a_new_length_replaces_both_limits_of_the_checkpoint(limit, steps, monkeypatch):
    first = compose_recipe(["recipe=finetune", "model.name=m", "trainer.epochs=1"])
    first.trainer.count_steps(250)
    saved = describe(first) | {"step": 100, "is_run": True}
    monkeypatch.setattr(earlier_run, "_read", lambda path: path and saved)
    trainer = compose_recipe(["resume=run", *[f"trainer.{limit}"] * bool(limit)]).trainer
    trainer.count_steps(250)
    assert trainer.max_steps == steps
