"""The callbacks, under stock Lightning too, and what the strategy refuses."""

import math
import sys

import pytest
import torch
from lightning.pytorch.callbacks import (
    LearningRateFinder,
    ModelCheckpoint,
    OnExceptionCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger

from moe_integrations import add_aux_loss, shard_experts
from moe_integrations.lightning import AuxLoss, MoEStrategy, ReplicaCheck, RoutingMonitor
from moe_integrations.lightning.callbacks import heat_map
from tests.lightning.modules import UNEVEN, Manual, Module, fit, loader, trainer_for
from tests.models import Net, assert_same, oracle_net
from tests.ranks import run_ranks


class Scheduled(Module):
    def training_step(self, batch):
        return add_aux_loss(self, super().training_step(batch), scale=ramp(self.global_step))


def ramp(step):
    return 2.0 + step


def scheduled(rank):
    module, trainer = Module(), trainer_for(None if rank is None else 2, callbacks=[AuxLoss(ramp)])
    trainer.fit(module, loader(UNEVEN[:2], rank))
    return module.net.layers[0].router.weight.detach()


def test_the_auxiliary_loss_follows_its_schedule_under_any_strategy():
    expected = fit(None, UNEVEN[:2], kind=Scheduled)[0]["net.layers.0.router.weight"]
    assert_same([scheduled(None), *run_ranks(2, scheduled)], [expected] * 3)


def first_step(rank):
    trainer = trainer_for(2, "moe", max_epochs=1, limit_train_batches=1)
    trainer.fit(Module(), loader(UNEVEN[:2], rank))
    return trainer.callback_metrics["aux_loss"]


def test_the_auxiliary_loss_is_logged():
    expected = oracle_net(Net().state_dict(), next(iter(loader(UNEVEN[:2], None))))[1]
    assert_same(run_ranks(2, first_step), [expected] * 2)


class Collapsed(Module):
    def build(self):
        self.net = Net(experts=4, balance_weight=0, z_weight=0).layers[0]
        self.net.router.weight.requires_grad_(False).zero_()  # All ties: experts 0 and 1.


def test_the_routing_monitor(tmp_path):
    images, logger = [], CSVLogger(tmp_path)
    logger.experiment.add_image = lambda *arguments: images.append(arguments)
    trainer = trainer_for(None, callbacks=[RoutingMonitor(3)], logger=logger)
    with pytest.warns(UserWarning, match="In 'net'") as caught:
        trainer.fit(Collapsed(), loader(UNEVEN, None))
    ours = [str(warning.message) for warning in caught if "In 'net'" in str(warning.message)]
    assert [
        "experts [2, 3] got no token" in ours[0],
        "2 experts got 100%" in ours[1],
        len(ours),
    ] == [True, True, 2]
    logged = {
        key.removeprefix("routing/net/"): v.item()
        for key, v in trainer.callback_metrics.items()
        if "routing" in key
    }
    assert logged == pytest.approx(
        {"max_load": 2, "entropy": math.log(4), "drop_rate": 0, "balance_loss": 1}
    )
    assert [(name, step) for name, _, step in images] == [("routing/load", 3), ("routing/load", 6)]
    assert images[0][1][:, 0, ::12].T.tolist() == [[1, 0, 0]] * 2 + [[0, 0, 1]] * 2
    assert heat_map([torch.ones(2), torch.ones(3)]).shape == (3, 24, 36)


def under_stock_ddp(rank):
    data = loader([(3, 4), (5, 6)], rank)
    trainer_for(2, "ddp", callbacks=[ReplicaCheck(1), AuxLoss()]).fit(Module(), data)
    trainer_for(2, {"expert_parallel": 1, "expert_slices": 2}, callbacks=[ReplicaCheck(1)]).fit(
        Module(), data
    )

    shard_experts(module := Module())  # Each rank then clips by a norm of its own.
    with pytest.raises(ValueError, match="differs between ranks.*MoEStrategy"):
        trainer_for(2, "ddp", callbacks=[ReplicaCheck(1), AuxLoss()]).fit(module, data)
    shard_experts((module := Module()).net)  # Lightning then broadcasts rank 0's experts.
    with pytest.raises(ValueError, match="should hold different experts.*MoEStrategy"):
        trainer_for(2, "ddp", callbacks=[ReplicaCheck()]).validate(module, data)


def test_the_replica_check_names_the_strategy_where_stock_ddp_does_harm():
    run_ranks(2, under_stock_ddp)


class Iterating(Module):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


class Factored(Module):
    def configure_optimizers(self):
        return torch.optim.Adafactor(self.parameters())


class OwnClipping(Module):
    def configure_gradient_clipping(self, *_, **__):
        torch.nn.utils.clip_grad_norm_(self.parameters(), 0.1)


def refused(rank, folder):
    saving = {
        "enable_checkpointing": True,
        "callbacks": [ModelCheckpoint(folder, save_on_exception=True)],
    }
    for message, kind, strategy, options in [
        ("dataloader_iter", Iterating, {}, {}),
        ("val_check_interval in time", Module, {}, {"val_check_interval": "00:00:01:00"}),
        ("save_on_exception", Module, {}, saving),
        ("StochasticWeightAveraging", Module, {}, {"callbacks": [StochasticWeightAveraging(0.1)]}),
        (
            "WeightAveraging with",
            Module,
            {"checkpoint": "sharded"},
            {"callbacks": [WeightAveraging()]},
        ),
        (
            "manual optimisation",
            Manual,
            {"fsdp": True},
            {"accumulate_grad_batches": 1, "gradient_clip_val": None},
        ),
        (
            "OnExceptionCheckpoint",
            Module,
            {},
            saving | {"callbacks": [OnExceptionCheckpoint(folder)]},
        ),
        ("Tuner", Module, {}, {"callbacks": [LearningRateFinder()]}),
        ("Adafactor", Factored, {}, {}),
        ("dense weights differ", OwnClipping, {}, {}),  # After the first step.
        ("does not divide", Module, {"expert_parallel": 3}, {}),
    ]:
        with pytest.raises(ValueError, match=message):
            trainer_for(2, strategy, **options).fit(kind(), loader(UNEVEN[:2], rank))


def test_what_cannot_work_is_refused_before_the_first_batch(tmp_path):
    run_ranks(2, refused, tmp_path)


def test_from_lightning_cli_and_hydra(monkeypatch):
    import hydra

    path = "moe_integrations.lightning.MoEStrategy"
    assert hydra.utils.instantiate({"_target_": path, "chunks": 2})._layout_options["chunks"] == 2
    pytest.importorskip("jsonargparse")
    monkeypatch.setattr(sys, "argv", ["cli"])
    arguments = [
        f"--trainer.strategy={path}",
        "--trainer.strategy.expert_slices=2",
        "--trainer.strategy.start_method=spawn",
    ]
    strategy = LightningCLI(
        Bare, args=[*arguments, "--trainer.logger=false"], run=False, seed_everything_default=False
    ).trainer.strategy
    assert (type(strategy), strategy._layout_options["expert_slices"]) == (MoEStrategy, 2)


class Bare(Module):
    def __init__(self):
        super().__init__()
