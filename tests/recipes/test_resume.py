"""A run that is stopped or killed, and then resumed, ends as one that was not."""

import json
import shlex
import signal

import pytest
import torch

from moe_recipes.training.checkpoint import last_checkpoint, read
from tests.ranks import run_ranks
from tests.recipes.runs import SAMPLES, TINY, command, moe_train, signalling

STEPS = 12
# With noise and a capacity, the end depends on the random draws and on which rank has which rows.
RANDOM = ["model.top_k=1", "router=capacity", "router.noise=0.5", "router.bias_rate=0.01"]
SCHEDULE = [f"trainer.max_steps={STEPS}", "trainer.checkpoint_every=4", "trainer.validate_every=4"]
SCHEDULE += ["optimizer.warmup_steps=2", "trainer.log_every=1", "data.val_tokens=200", "logger=csv"]
RUN = [*TINY, *RANDOM, *SCHEDULE, "data.batch_size=8", "data.context=16"]
RUN += ["trainer.accumulate_grad_batches=2"]


def weights(folder):
    return read(last_checkpoint(folder), weights=True)["state_dict"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return moe_train(folder, *RUN)["val_loss"], weights(folder)


def assert_ends_alike(folder, unbroken):
    summary = json.loads((folder / "summary.json").read_text())
    assert (summary["steps"], summary["val_loss"]) == (STEPS, unbroken[0])
    torch.testing.assert_close(weights(folder), unbroken[1], rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "to", "more"),
    [
        ("SIGTERM", "command", []),
        ("SIGINT", "group", []),
        ("SIGTERM", "rank", ["trainer.sharded_checkpoint=true"]),
    ],
)
def test_a_signal_leaves_a_checkpoint_that_resumes(name, to, more, unbroken, tmp_path):
    folder = tmp_path / "my run"
    code, _, errors = command(*RUN, *more, f"output_dir={folder}", signalling(name, to, step=3))
    step = read(last_checkpoint(folder))["global_step"]
    assert code == 1
    assert step == 3 or (to == "command" and 3 < step < STEPS)
    assert "Traceback" not in errors
    message, _, advice = errors.splitlines()[-1].partition(" run the same command with ")
    assert message == f"moe-train: stopped at step {step}; to go on,"
    assert command(*RUN, *more, *shlex.split(advice)).code == 0
    assert_ends_alike(folder, unbroken)
    resumed = (folder / "logs/version_1/metrics.csv").read_text().splitlines()
    assert dict(zip(*(row.split(",") for row in resumed[:2]), strict=True))["step"] == str(step)


@pytest.mark.slow
@pytest.mark.parametrize(("to", "code"), [("group", -signal.SIGKILL), ("rank", 1)])
def test_a_killed_run_resumes_from_its_periodic_checkpoint(to, code, unbroken, tmp_path):
    assert command(*RUN, f"output_dir={tmp_path}", signalling("SIGKILL", to, step=6)).code == code
    assert read(last_checkpoint(tmp_path))["global_step"] == 4
    moe_train(tmp_path, *RUN, f"resume={last_checkpoint(tmp_path)}")
    assert_ends_alike(tmp_path, unbroken)


def run_in_place(_, overrides):
    from moe_recipes.train import compose_recipe

    compose_recipe(overrides).run()


@pytest.mark.slow
def test_under_a_launcher_it_runs_on_the_launchers_ranks(unbroken, tmp_path):
    run_ranks(2, run_in_place, [*RUN, f"output_dir={tmp_path}"])
    assert_ends_alike(tmp_path, unbroken)


def test_the_first_checkpoint_format_resumes(tmp_path):
    options = [f"resume={SAMPLES / 'lm-v1.ckpt'}", "trainer.max_steps=202", "data.val_tokens=512"]
    summary = moe_train(tmp_path, *TINY, *options)
    assert summary["steps"] == 202
    assert summary["val_loss"] < 4  # An untrained model has ln 256 = 5.5.
