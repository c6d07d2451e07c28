"""Logs, metrics, generation and prediction on uneven ranks."""

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric, SumMetric
from torchmetrics.classification import BinaryAUROC
from torchmetrics.retrieval import RetrievalMAP

from moe_integrations import serve_experts
from tests.lightning.modules import (
    UNEVEN,
    Module,
    adding_its_own_aux_loss,
    loader,
    predicted_unevenly,
    trainer_for,
)
from tests.models import Net, assert_same, generated, tokens
from tests.ranks import run_ranks

REDUCTIONS = ("mean", "sum", "max", "min")


class Logging(Module):
    def build(self):
        super().build()
        self.retrieval = RetrievalMAP()
        self.auroc, self.rows, self.mean = BinaryAUROC(), SumMetric(), MeanMetric()

    def log_all(self, stage, batch):
        y = self(batch)[:, 0]
        for name in REDUCTIONS:
            options = {
                "reduce_fx": name,
                "sync_dist": name != "sum",
                "on_step": True,
                "on_epoch": True,
            }
            self.log(f"{stage}_{name}", getattr(y, name)(), **options)
        self.log(f"{stage}_one", 1.0, sync_dist=True, on_epoch=True)
        return y

    def training_step(self, batch):
        self.rows.update(len(batch))
        self.log("rows", self.rows, on_step=False, on_epoch=True)
        return self.log_all("train", batch).square().mean()

    def on_train_batch_end(self, outputs, batch, index):
        self.log("late", batch.sum(), reduce_fx="sum", on_epoch=True)

    def validation_step(self, batch, index, dataloader_idx):
        y = self.log_all("val", batch)
        self.auroc.update(y.sigmoid(), batch[:, 1] > 0)
        self.mean.update(y)
        self.retrieval.update(y, batch[:, 1] > 0, (batch[:, 2] > 0).long())
        self.log("metric", self.mean, add_dataloader_idx=False) if dataloader_idx else None
        self.seen.append(len(batch))
        return len(batch)

    def on_validation_batch_end(self, outputs, batch, *_):
        assert outputs == len(batch)

    def on_validation_epoch_end(self):
        self.log("retrieval", self.retrieval.compute())
        self.log("auroc", self.auroc.compute())
        self.log(
            "integer",
            self.trainer.strategy.reduce(torch.tensor(self.global_rank, device=self.device)) * 2
            + 1
            - self.trainer.world_size,
        )


class History(pl.Callback):
    def __init__(self):
        self.steps = []

    def record(self, trainer, *_):
        self.steps.append({k: v for k, v in trainer.logged_metrics.items() if k != "aux_loss"})

    on_train_batch_start = on_train_epoch_end = record


def logged(rank, sizes):
    module = (adding_its_own_aux_loss(Logging) if rank is None else Logging)()
    trainer = trainer_for(
        None if rank is None else 3,
        callbacks=[history := History()],
        max_epochs=1,
        num_sanity_val_steps=0,
    )
    trainer.fit(
        module, loader(sizes, rank), [loader(sizes, rank), loader(sizes, rank, stream=True)]
    )
    history.record(trainer)
    return history.steps, module.seen


@pytest.mark.slow_except("rank 2 empty")
@pytest.mark.parametrize("sizes", [UNEVEN[:3], UNEVEN[2::-1]], ids=["rank 2 empty", "rank 0 empty"])
def test_every_reduction_and_metric_is_that_of_one_process(sizes):
    expected = logged(None, sizes)[0]
    assert (expected[-1]["val_one/dataloader_idx_0"], expected[-1]["rows"]) == (1, 33)
    for rank, (steps, seen) in enumerate(run_ranks(3, logged, sizes)):
        torch.testing.assert_close(steps, expected, rtol=1e-6, atol=1e-6, check_dtype=False)
        assert seen == 2 * list(sizes[rank])


def evaluated(rank, stage):
    trainer = trainer_for(None if rank is None else 3)
    return getattr(trainer, stage)(Module(rank or 0), loader(UNEVEN[:3], rank), verbose=False)[0][
        "val"
    ]


@pytest.mark.slow_except("validate")
@pytest.mark.parametrize("stage", ["validate", "test"])
def test_evaluation_without_fit(stage):
    assert run_ranks(3, evaluated, stage) == pytest.approx(
        [evaluated(None, stage)] * 3, abs=1e-10, rel=0
    )


class Generating(Module):
    def predict_step(self, batch):
        return [(int(n), generated(self, int(n) % 5, int(n))) for n in batch]

    def validation_step(self, batch):
        self.seen += self.predict_step(batch)
        self.log("last", self.seen[-1][1].sum())


def predicted(rank, ranks, strategy):
    module, trainer = (
        Generating(rank),
        trainer_for(ranks, strategy, use_distributed_sampler=True, max_steps=0),
    )
    data = DataLoader(range(17), 2)
    trainer.fit(module, DataLoader(tokens(4, 0)))
    trainer.validate(module, data, verbose=False)
    return [pair for batch in trainer.predict(module, data) for pair in batch], module.seen


@pytest.mark.slow_except("2-{}")
@pytest.mark.parametrize(
    ("ranks", "strategy"), [(2, {}), (4, {}), (4, {"expert_parallel": 2, "fsdp": True})], ids=str
)
def test_each_of_17_samples_is_generated_once(ranks, strategy):
    net, results = Net(), run_ranks(ranks, predicted, ranks, strategy)
    for by_rank in zip(*results, strict=True):
        pairs = sorted((pair for pairs in by_rank for pair in pairs), key=lambda pair: pair[0])
        assert_same(pairs, [(n, generated(net, n % 5, n)) for n in range(17)])


def test_prediction_with_a_rank_that_has_nothing():
    assert run_ranks(3, predicted_unevenly) == [list(sizes) for sizes in UNEVEN[:3]]


class SampleOnRank0(pl.Callback):
    def sample(self, trainer, module):
        with serve_experts(module):
            if trainer.is_global_zero:
                module.seen.append(generated(module, 3, 0))

    on_train_start = on_validation_epoch_end = on_train_epoch_end = sample


def sampling(rank):
    module, data = Module(rank), loader(UNEVEN[:2], rank)
    trainer_for(2, callbacks=[SampleOnRank0()], max_epochs=1).fit(module, data, data)
    return module.seen


@pytest.mark.slow
def test_a_callback_samples_on_rank_0_inside_serve_experts():
    on_0, on_1 = run_ranks(2, sampling)
    assert (len(on_0), on_1) == (4, [])
    assert_same(on_0[1], generated(Net(), 3, 0))


class Gathering(Module):
    def validation_step(self, batch):
        self.seen.append(self.all_gather(generated(self, 3 * self.global_rank, 0)[0]).shape[0])


def gathering(rank):
    module = Gathering()
    trainer_for(2).validate(module, loader([(1, 2), (3, 4)], rank), verbose=False)
    trainer_for(2, {"pad_samplers": True}, use_distributed_sampler=True).validate(
        module, DataLoader(range(3)), verbose=False
    )
    assert module.seen == [2] * 4
    with pytest.raises(ValueError, match=r"rank 0 had \[1\]; rank 1 had \[2\]"):
        module.all_gather(torch.ones(1 + rank))
    with pytest.raises(
        ValueError, match=("not every rank has a batch", r"ranks \[0\] raised")[rank]
    ):
        trainer_for(2).validate(module, loader([(1, 2), (3,)], rank), verbose=False)


def test_all_gather_in_a_step_works_or_says_why_not():
    run_ranks(2, gathering)
