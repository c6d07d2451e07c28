"""Lightning's own tools see the whole model."""

import warnings

import pytest
import torch
from lightning.pytorch.callbacks import LearningRateFinder, ModelSummary
from torch.distributed.fsdp import CPUOffloadPolicy

from moe_integrations import full_state_dict
from moe_integrations.lightning import MoEStrategy
from tests.lightning.modules import UNEVEN, Module, adding_its_own_aux_loss, loader, trainer_for
from tests.models import assert_same
from tests.ranks import run_ranks

SIZES = UNEVEN[:2]


class Summary(ModelSummary):
    def summarize(self, rows, total, trainable, *_, **__):
        self.seen = dict(rows)["Params"], total, trainable


def trained(rank, strategy, path):
    kind = Module if rank is not None else adding_its_own_aux_loss(Module)
    trainer = trainer_for(rank is not None and 2, strategy, callbacks=[summary := Summary(3)])
    trainer.fit(module := kind(), loader(SIZES, rank))
    trainer.save_checkpoint(path)
    return getattr(summary, "seen", None), full_state_dict(module)


@pytest.mark.slow_except("options0")
@pytest.mark.parametrize(
    "options",
    [{}, {"fsdp": True, "offload_policy": CPUOffloadPolicy(False), "reshard_after_forward": False}],
)
def test_the_summary_and_load_from_checkpoint_have_all_experts(options, tmp_path):
    options = options | {"checkpoint": "sharded"}
    (summary, state), _ = run_ranks(2, trained, options, tmp_path / "sharded.ckpt")
    expected_summary, expected = trained(None, None, tmp_path / "alone.ckpt")
    assert summary == expected_summary
    assert_same(state, expected)
    assert_same(
        Module.load_from_checkpoint(tmp_path / "sharded.ckpt", seed=5).state_dict(), state, 0
    )


def test_an_option_that_fsdp2_lacks_gets_its_alternative():
    with pytest.raises(ValueError, match="cpu_offload.*offload_policy=CPUOffloadPolicy"):
        MoEStrategy(fsdp=True, cpu_offload=True)


def found(rank, folder):
    warnings.filterwarnings("error", ".*leaves out the auxiliary loss")
    kind = Module if rank is not None else adding_its_own_aux_loss(Module)
    finder = LearningRateFinder(1e-3, 0.3, num_training_steps=4, update_attr=False)
    trainer = trainer_for(rank is not None and 1, callbacks=[finder], default_root_dir=folder)
    trainer.fit(module := kind(), loader(UNEVEN[:1], 0))
    return torch.tensor(finder.optimal_lr.results["loss"]), module.state_dict()


def test_the_rate_finder_runs_on_one_device_with_the_auxiliary_loss(tmp_path):
    ((losses, state),) = run_ranks(1, found, tmp_path)
    expected_losses, expected = found(None, tmp_path)
    assert len(losses) == len(expected_losses) > 2
    assert_same(state, expected)
