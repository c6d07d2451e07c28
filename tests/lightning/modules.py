"""An ordinary LightningModule, and its training under stock Lightning on one device."""

import functools

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, IterableDataset

from moe_integrations import add_aux_loss, full_state_dict
from moe_integrations.lightning import MoEStrategy
from tests.models import LR, MAX_NORM, Net, tokens
from tests.nccl.accelerator import StandInAccelerator
from tests.ranks import here

UNEVEN = ((4, 5, 6, 7, 1), (8, 2), (), (3, 9, 10))  # The rows of each rank's batches.


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def loader(sizes, rank, stream=False):
    """One rank's batches or, with no rank, the joined batches of all."""
    by_rank = [[tokens(rows, rows).cpu() for rows in own] for own in sizes]
    joined = [torch.cat([b[i] for b in by_rank if i < len(b)]) for i in range(max(map(len, sizes)))]
    batches = joined if rank is None else by_rank[rank]
    return DataLoader(Stream(batches) if stream else batches, batch_size=None)


class Module(pl.LightningModule):
    def __init__(self, seed=0, **net_options):
        super().__init__()
        self.seed, self.net_options, self.seen = seed, net_options, []
        self.build()

    def build(self):
        self.net = Net(self.seed, **{"device": "cpu"} | self.net_options)

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return self(batch).square().mean()

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("train", loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val", self.loss(batch))

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), LR, momentum=0.5)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def trainer_for(ranks, strategy=None, **options):
    """With no `ranks`, stock Lightning on one device."""
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    defaults = {
        "max_epochs": 2,
        "accumulate_grad_batches": 2,
        "gradient_clip_val": MAX_NORM,
        "use_distributed_sampler": False,
    }
    if not isinstance(strategy, str):
        strategy = MoEStrategy(**strategy or {}) if ranks else "auto"
    accelerator = "cpu" if here().type == "cpu" else StandInAccelerator()
    return pl.Trainer(
        accelerator=accelerator, devices=ranks or 1, strategy=strategy, **quiet | defaults | options
    )


@functools.cache
def adding_its_own_aux_loss(kind):
    class ByHand(kind):
        def loss_to_train(self, loss):
            return add_aux_loss(self, loss)

        def training_step(self, batch):
            loss = super().training_step(batch)
            return None if loss is None else add_aux_loss(self, loss)

    return ByHand


def outcome(trainer, module):
    metrics = {
        name: value for name, value in trainer.callback_metrics.items() if name != "aux_loss"
    }
    rate = trainer.optimizers[0].param_groups[0]["lr"]
    return full_state_dict(module), metrics, trainer.global_step, rate


def fit(rank, sizes, strategy=None, kind=Module, net=None, stream=False, resume=None, **options):
    """`rank` None is the reference: one device, the joined batches, and no code of the adapter."""
    module = (adding_its_own_aux_loss(kind) if rank is None else kind)(rank or 0, **net or {})
    copies = (strategy or {}).get("tensor_parallel", 1)
    trainer = trainer_for(None if rank is None else len(sizes) * copies, strategy, **options)
    data = loader(sizes, None if rank is None else rank // copies, stream)
    trainer.fit(module, data, data, ckpt_path=resume)
    return outcome(trainer, module)


class Manual(Module):
    automatic_optimization = False

    def training_step(self, batch):
        loss = self.loss(batch)
        self.manual_backward(self.loss_to_train(loss))
        self.clip_gradients(self.optimizers(), 0.5)
        self.optimizers().step()
        self.optimizers().zero_grad()

    def loss_to_train(self, loss):
        return loss


class Float32(Module):
    def loss(self, batch):
        return self(batch.to(self.dtype)).float().square().mean()


def predicted_unevenly(rank):
    return [
        len(y)
        for y in trainer_for(3).predict(Module(), loader(UNEVEN[:3], rank, stream=True)) or []
    ]
