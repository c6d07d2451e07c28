"""The `optimizer` config group, and the benchmark of the all-reduces."""

import os
import sys

import pytest
import torch

from moe_recipes import cli, train
from moe_recipes.bench import all_reduce
from moe_recipes.lm.config import default_config
from moe_recipes.lm.optimizer import build_optimizer
from tests.recipes.test_commands import SAMPLE, TINY, moe_train, text  # noqa: F401


def test_a_run_with_every_kind_of_compression(text, tmp_path):  # noqa: F811
    wires = ["trainer.reduce_dtype=bf16", "trainer.exchange_dtype=fp8"]
    moe_train(text, tmp_path, "optimizer=onebit_adam", "trainer.max_steps=10", *wires)
    (state,) = torch.load(tmp_path / "checkpoints/last.ckpt", weights_only=True)["optimizer_states"]
    assert [state["param_groups"][0][name] for name in ("freeze_step", "steps")] == [2, 10]
    assert state["state"][0]["worker_error@1/2"].any()


@pytest.mark.parametrize("choice", ["adamw", "onebit_adam", "onebit_lamb", "zero_one_adam"])
def test_each_choice_builds_its_optimizer(choice):
    optimizer = build_optimizer(default_config(choice), torch.nn.Linear(1, 1))
    assert type(optimizer).__name__.lower() == choice.replace("_", "")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["optimizer=sgd"], "optimizer/sgd"),
        (["optimizer.freeze_step=5"], "AdamW has no such option"),
        (["trainer.reduce_dtype=fp8"], "reduce_dtype is 'fp8'"),
        (["trainer.exchange_dtype=int4"], "exchange_dtype is 'int4'"),
        (["optimizer=onebit_adam", f"resume={SAMPLE}"], "to resume has AdamW"),
    ],
)
def test_bad_options_get_one_line(overrides, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.delattr("lightning.pytorch.Trainer.fit")  # It would start pytest again as rank 1.
    monkeypatch.setattr(sys, "argv", ["moe-train", *TINY, *overrides])
    with pytest.raises(SystemExit, match=f"^moe-train: .*{message}"):
        train.main()


def test_the_benchmark_runs_on_loopback(monkeypatch, capsys):
    monkeypatch.setattr(all_reduce, "MEBIBYTES", 1)
    cli.main(["bench", "--all-reduce", "--rounds", "1"])
    methods = [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:5]]
    assert methods == ["fp32", "fp16", "bf16", "1-bit"]
