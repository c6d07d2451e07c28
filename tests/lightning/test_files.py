"""What Lightning writes and reads under the strategy: URLs, hyperparameters, damage and graphs."""

import datetime
import os
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.checkpoint.stores import serve_bucket
from tests.lightning.modules import Module, fit, loader, trainer_for
from tests.models import assert_same, tokens
from tests.ranks import run_ranks

ROWS = ((4, 5), (8,))


def saving(rank, place, form, hyperparameter):
    module, keeper = Module(), ModelCheckpoint(place, "saved")
    module.save_hyperparameters({"data": hyperparameter})
    options = {"callbacks": [keeper], "enable_checkpointing": True, "max_epochs": 1}
    trainer_for(2, {"checkpoint": form}, **options).fit(module, loader(ROWS, rank))


def through_a_url(rank, folder, form):
    os.chdir(folder)
    serve_bucket(folder / "store")
    saving(rank, "bucket://run", form, Path("data"))
    return fit(rank, ROWS, resume="bucket://run/saved.ckpt")[0]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["full", "sharded"])
def test_a_checkpoint_with_a_path_hyperparameter_resumes_from_a_url(form, tmp_path):
    assert_same(run_ranks(2, through_a_url, tmp_path, form)[0], fit(None, ROWS)[0])
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


def refusals(rank, folder):
    with pytest.raises(TypeError, match="the hyperparameter 'data' holds an object"):
        saving(rank, folder, "sharded", datetime.date.min)
    with pytest.raises(ValueError, match="cannot run a logger with log_graph=True"):
        drawing(rank, folder)
    saving(rank, folder, "full", None)
    if rank == 0:
        file = folder / "saved.ckpt"
        weight = next(iter(torch.load(file)["state_dict"].values())).numpy().tobytes()
        file.write_bytes(file.read_bytes().replace(weight, weight[::-1]))
    with pytest.raises(ValueError, match="saved.ckpt' is damaged"):
        fit(rank, ROWS, resume=folder / "saved.ckpt")


def test_what_would_fail_later_is_refused_at_the_start(tmp_path):
    run_ranks(2, refusals, tmp_path)


def drawing(rank, folder):
    module, logger = Module(), TensorBoardLogger(folder, log_graph=True)
    module.example_input_array = tokens(3, 0)
    trainer = trainer_for(None if rank is None else 2, logger=logger, max_epochs=1)
    trainer.fit(module, loader(ROWS, rank))
    return logger.log_dir


@pytest.mark.filterwarnings("ignore")
def test_one_device_logs_the_graph(tmp_path):
    graph = EventAccumulator(drawing(None, tmp_path)).Reload().Graph()
    assert any("expert_mlp" in node.op for node in graph.node)
