"""Both forms of checkpoint resume at another world size."""

import functools
import os
import signal
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.trainer.connectors import signal_connector

from moe_integrations.parallel import moves
from tests.lightning.modules import UNEVEN, Module, fit, loader, trainer_for
from tests.models import assert_same
from tests.ranks import run_ranks

# The same joined batches, shared out in two ways.
ROWS = {2: ((4, 5, 6), (8, 2)), 4: ((), (4, 5, 6), (), (8, 2))}


def saving(rank, folder, strategy, averaging=False, sizes=ROWS[2], **options):
    callbacks = [ModelCheckpoint(folder, "saved", enable_version_counter=False)]
    callbacks += [WeightAveraging()] * averaging
    return fit(rank, sizes, strategy, callbacks=callbacks, enable_checkpointing=True, **options)


def resumed_on_one_rank(_, path, strategy):
    module, trainer = Module(1), trainer_for(1, strategy)
    trainer.fit(module, loader(ROWS[2], None), ckpt_path=path)
    return module.state_dict()


@pytest.mark.slow_except("full-False")
@pytest.mark.parametrize("fsdp", [False, True])
@pytest.mark.parametrize("form", ["full", "sharded"])
def test_saved_on_2_ranks_resumes_on_1_and_4(form, fsdp, tmp_path):
    strategy, path, expected = (
        {"checkpoint": form, "fsdp": fsdp},
        tmp_path / "saved.ckpt",
        fit(None, ROWS[2])[0],
    )
    state = run_ranks(2, functools.partial(saving, max_epochs=1), tmp_path, strategy)[0][0]
    assert path.is_dir() == (form == "sharded")
    assert_same(run_ranks(1, resumed_on_one_rank, path, {})[0], expected)
    resume = functools.partial(fit, resume=path, net={"device": "meta"})
    assert_same(run_ranks(4, resume, ROWS[4], strategy | {"expert_parallel": 2})[0][0], expected)
    if form == "full":
        assert_same(Module.load_from_checkpoint(path, weights_only=True).state_dict(), state, 0)
        assert_same(fit(None, ROWS[2], resume=path)[0], expected)


class WithAdam(Module):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05, eps=1e-3)


def rebalancing(rank, strategy):
    with mock.patch.object(moves, "move", wraps=moves.move) as move:
        options = {} if strategy.get("fsdp") else {"callbacks": [WeightAveraging()]}
        return fit(rank, ROWS[2], strategy, WithAdam, **options)[0], move.call_count


@pytest.mark.slow_except("False")
@pytest.mark.parametrize("fsdp", [False, True])
def test_experts_move_with_adam_s_state_and_their_average(fsdp):
    state, moved = run_ranks(2, rebalancing, {"rebalance_every": 1, "fsdp": fsdp})[0]
    assert moved
    assert_same(state, rebalancing(None, {"fsdp": fsdp})[0])


def best(rank, folder, strategy):
    module, data = Module(), loader(UNEVEN[:2], rank)
    keeper = ModelCheckpoint(folder, monitor="val", mode="max", save_last=True)  # The first epoch.
    trainer = trainer_for(2, strategy, callbacks=[keeper], enable_checkpointing=True, max_epochs=3)
    trainer.fit(module, data, data)
    last = trainer.callback_metrics["val"].item()
    assert trainer.test(module, data, ckpt_path="best", verbose=False)[0]["val"] == pytest.approx(
        keeper.best_model_score.item(), abs=1e-10
    )
    assert last < keeper.best_model_score


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [{}, {"checkpoint": "sharded"}, {"fsdp": True}], ids=str)
def test_testing_the_best_checkpoint(strategy, tmp_path):
    run_ranks(2, best, tmp_path, strategy)


@pytest.mark.slow
def test_weight_averaging_is_saved_whole_and_resumes(tmp_path):
    expected = saving(None, tmp_path / "one", None, True)[0]
    run_ranks(2, functools.partial(saving, max_epochs=1), tmp_path / "two", {}, True)
    resume = functools.partial(saving, resume=tmp_path / "two" / "saved.ckpt")
    assert_same(run_ranks(4, resume, tmp_path / "four", {}, True, ROWS[4])[0][0], expected)
    one, four = (
        torch.load(tmp_path / name / "saved.ckpt", weights_only=True) for name in ("one", "four")
    )
    for key in ("state_dict", "current_model_state"):
        assert_same(four[key], one[key])


def signalled(rank, folder):
    class Signalled(Module):
        def loss(self, batch):
            if rank == 1 and self.trainer.fit_loop.batch_idx == 0:
                os.kill(os.getpid(), signal.SIGUSR1)  # Between two collectives.
            return super().loss(batch)

    os.environ.update(
        SLURM_JOB_ID="7",
        SLURM_NTASKS="2",
        SLURM_NTASKS_PER_NODE="2",
        SLURM_PROCID=str(rank),
        SLURM_LOCALID=str(rank),
        SLURM_NODEID="0",
    )
    commands = []
    signal_connector.call = lambda command: commands.append(command) or 0
    trainer = trainer_for(2, plugins=SLURMEnvironment(), default_root_dir=folder, max_epochs=1)
    trainer.fit(Signalled(), loader(ROWS[2], rank))
    return commands


def test_slurm_s_signal_saves_at_the_end_of_the_step(tmp_path):
    assert run_ranks(2, signalled, tmp_path) == [[["scontrol", "requeue", "7"]], []]
    saved = torch.load(tmp_path / "hpc_ckpt_1.ckpt", weights_only=True)
    assert saved["global_step"] == 1
    assert_same(saved["state_dict"], fit(None, ROWS[2], max_steps=1)[0])
