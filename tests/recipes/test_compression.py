"""The `optimizer` config group, and the benchmark of the all-reduces."""

import pytest
import torch

from moe_recipes import cli
from moe_recipes.bench import all_reduce
from moe_recipes.train import compose_recipe
from moe_recipes.training.optimizer import build_optimizer
from tests.recipes.runs import TINY, moe_train


@pytest.mark.slow
def test_a_run_with_every_kind_of_compression(text, tmp_path):
    options = ["optimizer=onebit_adam", "compression=fp8", "trainer.max_steps=10"]
    moe_train(tmp_path, f"data.path={text}", *TINY, *options)
    (state,) = torch.load(tmp_path / "checkpoints/last.ckpt", weights_only=True)["optimizer_states"]
    assert [state["param_groups"][0][name] for name in ("freeze_step", "steps")] == [2, 10]
    assert state["state"][0]["worker_error@1/2"].any()


@pytest.mark.parametrize("choice", ["adamw", "onebit_adam", "onebit_lamb", "zero_one_adam"])
def test_each_choice_builds_its_optimizer(choice):
    optimizer = build_optimizer(compose_recipe([f"optimizer={choice}"]), torch.nn.Linear(1, 1))
    assert type(optimizer).__name__.lower() == choice.replace("_", "")


@pytest.mark.slow
def test_the_benchmark_runs_on_loopback(monkeypatch, capsys):
    monkeypatch.setattr(all_reduce, "MEBIBYTES", 1)
    cli.main(["bench", "--all-reduce", "--rounds", "1"])
    methods = [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:5]]
    assert methods == ["fp32", "fp16", "bf16", "1-bit"]
