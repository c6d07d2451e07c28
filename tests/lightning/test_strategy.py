"""`MoEStrategy` on real ranks, against the oracle."""

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader

from moe_integrations import full_state_dict
from moe_integrations.lightning import MoEStrategy
from tests import models
from tests.models import LR, MAX_NORM, MICRO_BATCHES, STEPS, Net, assert_same, batch, loss_of
from tests.ranks import run_ranks


class Module(pl.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        self.net = Net(seed)

    def train_dataloader(self):
        indices = range(self.global_step * MICRO_BATCHES, 2 * STEPS * MICRO_BATCHES)
        return DataLoader([batch(self.global_rank, i) for i in indices], batch_size=None)

    def training_step(self, x):
        return loss_of(self.net(x))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), LR, momentum=0.5)


def fit(rank, ranks, options, steps, resume, save):
    module = Module(seed=rank)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=MoEStrategy(**options) if options else "moe",
        max_steps=steps,
        accumulate_grad_batches=MICRO_BATCHES,
        gradient_clip_val=MAX_NORM,
        use_distributed_sampler=False,
        barebones=True,
    )
    trainer.fit(module, ckpt_path=resume)
    if save:
        trainer.save_checkpoint(save)
    return full_state_dict(module.net)


@pytest.mark.parametrize(
    ("ranks", "options"), [(1, {}), (2, {}), (4, {"expert_parallel": 2})], ids=str
)
def test_trains_as_one_process(ranks, options):
    state = run_ranks(ranks, fit, ranks, options, STEPS, None, None)[0]
    assert_same(state, models.trained_by_the_oracle(ranks)[0])


def test_a_checkpoint_holds_every_expert_and_resumes_in_another_layout(tmp_path):
    path = tmp_path / "step1.ckpt"
    saved = run_ranks(2, fit, 2, {}, 1, None, path)[0]
    assert_same(Module.load_from_checkpoint(path, weights_only=True).net.state_dict(), saved, 0)
    for options in ({}, {"expert_parallel": 1, "expert_slices": 2}):
        state = run_ranks(2, fit, 2, options, STEPS, path, None)[0]
        assert_same(state, models.trained_by_the_oracle(2)[0])
