"""What the adapter relies on in Lightning, beyond its documented hooks. Each fails if that changes.

The launcher's method, SLURM's handler and WeightAveraging's copy are also run by their own tests.
"""

import copy
import inspect

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers.multiprocessing import _MultiProcessingLauncher
from torch.utils.data import DistributedSampler
from torchmetrics import SumMetric

from moe_integrations.lightning.loaders import remove_padding
from moe_integrations.lightning.metrics import metrics_of_any_ranks
from tests.lightning.modules import UNEVEN, Float32, Module, loader, trainer_for


def test_the_order_of_a_batch_and_the_places_that_we_patch():
    events = []

    def note(owner, name, label=None):
        original = getattr(owner, name)
        setattr(owner, name, lambda *a, **k: events.append(label or name) or original(*a, **k))

    class Watched(Float32):
        def training_step(self, batch):
            events.append(self._current_fx_name)
            return super().training_step(batch)

        def on_before_backward(self, loss):
            events.append(f"scaled by {round((loss / self.loss(data[0])).item())}")

    module, callback, data = (
        Watched(dtype=torch.float32, balance_weight=0, z_weight=0),
        pl.Callback(),
        [torch.ones(2, 7)],
    )
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=8))
    trainer = trainer_for(None, plugins=plugin, callbacks=[callback], max_epochs=1)
    for name in ("convert_input", "pre_backward", "clip_grad_by_norm"):
        note(plugin, name)
    note(module, "on_before_batch_transfer")
    note(callback, "on_train_batch_end", "callback's end")
    note(module, "on_train_batch_end", "module's end")
    note(trainer._logger_connector, "on_batch_end", "logs are read")
    trainer.fit(module, torch.utils.data.DataLoader(data, batch_size=None))
    assert events == [
        *("convert_input", "on_before_batch_transfer", "training_step", "pre_backward"),
        "scaled by 4",  # 8, over two micro-batches.
        *("clip_grad_by_norm", "callback's end", "module's end", "logs are read"),
    ]
    assert (
        callback.log == module.log
    )  # A callback has its own reference, which needs its own patch.


def test_a_value_logged_as_synced_on_rank_zero_only_is_not_reduced():
    class Logging(Module):
        def validation_step(self, batch):
            self.trainer.strategy.reduce = None
            self.log("value", 3.0, sync_dist=True, rank_zero_only=True)

    trainer = trainer_for(None)
    trainer._accelerator_connector.__class__ = type(
        "Many", (type(trainer._accelerator_connector),), {"is_distributed": True}
    )
    assert trainer.validate(Logging(), loader(UNEVEN, None), verbose=False) == [{"value": 3.0}]


def test_the_private_names_that_we_use():
    trainer, module = trainer_for(None), Module()
    assert trainer._val_check_time_interval is None
    assert module._device_mesh is module.device_mesh is None
    assert list(
        inspect.signature(trainer._signal_connector._slurm_sigusr_handler_fn).parameters
    ) == ["signum", "_"]
    assert list(
        inspect.signature(_MultiProcessingLauncher._collect_rank_zero_results).parameters
    ) == ["self", "trainer", "results"]
    strategy = DDPStrategy(start_method="fork", static_graph=True)
    assert (strategy._start_method, strategy._ddp_kwargs, strategy._ddp_comm_hook) == (
        "fork",
        {"static_graph": True},
        None,
    )
    (averaging := WeightAveraging()).setup(trainer, module, "fit")
    assert type(averaging._average_model.module) is Module


def test_two_fields_take_the_padding_out_of_a_sampler():
    loaders = [
        torch.utils.data.DataLoader(range(2), sampler=DistributedSampler(range(2), 3, r, False))
        for r in range(3)
    ]
    for one in loaders:
        remove_padding(one)
    assert [(len(one), list(one.sampler)) for one in loaders] == [(1, [0]), (1, [1]), (0, [])]


def test_a_metric_synchronises_through_the_method_that_we_replace_and_can_still_be_copied():
    metric, calls = SumMetric(distributed_available_fn=distributed), []
    metric.update(2.0)
    with metrics_of_any_ranks(metric, None, lambda: calls.append("synchronised")):
        assert (metric.compute(), calls) == (2, ["synchronised"])
        twin = copy.deepcopy(metric)
    assert twin._sync_dist.args == (twin,)


def distributed():
    return True
