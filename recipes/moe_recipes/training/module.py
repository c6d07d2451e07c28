"""The base of each recipe's LightningModule."""

import math
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

from moe_backends.xpu import ipex
from moe_integrations import clip_grad_norm_
from moe_integrations.optim import ZeroOneAdam
from moe_integrations.parallel.state import parameters_of
from moe_recipes.training import checkpoint
from moe_recipes.training.batches import StepSampler
from moe_recipes.training.config import TrainingConfig
from moe_recipes.training.optimizer import build_optimizer, rate


class RecipeModule(pl.LightningModule):
    """Loaders, optimizer and seeds. To Lightning, each optimizer step is an epoch.

    A recipe builds its model and sets the three attributes below. Its `training_step` logs "loss",
    and its `validation_step` logs "val_loss" and perhaps more "val_*".
    """

    train_set: Any  # Map-style datasets.
    val_set: Any
    tokens_per_example: int

    validates_first = False  # Whether the validation loss before the first step is of interest.
    sampler = StepSampler
    collate: Callable[[Any], Any] | None = None  # Makes a batch, if not by stacking.

    def __init__(self, config: TrainingConfig) -> None:
        super().__init__()
        self.config = config
        self.figures: dict[str, Any] = {}  # More for the summary.

    def describe(self) -> dict[str, Any]:
        """What it takes, beside the options and the weights, to use a checkpoint."""
        return {}

    def token_ids(self, batch: Any) -> torch.Tensor:
        """For the report: an id for each token that the layers see, negative for padding."""
        raise NotImplementedError

    def token_text(self, token: int) -> str:
        raise NotImplementedError

    def finish(self, folder: Path) -> None:
        """Called on every rank, once the run in `folder` is complete."""

    def step_sampler(self) -> StepSampler:
        size, seed = self.config.data.batch_size, self.config.seed
        return self.sampler(len(self.train_set), size, seed, lambda: self.global_step)

    def train_dataloader(self) -> DataLoader[Any]:
        rows, sampler = self._rows_at_once(), self.step_sampler()
        return DataLoader(self.train_set, rows, sampler=sampler, collate_fn=self.collate)

    def val_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.val_set, self._rows_at_once(), collate_fn=self.collate)

    def _rows_at_once(self) -> int:
        passes = self.trainer.world_size * self.trainer.accumulate_grad_batches
        return -(-self.config.data.batch_size // passes)

    def configure_optimizers(self) -> Any:
        optimizer = build_optimizer(self.config, self)
        if self.config.accelerator.ipex:
            optimizer = ipex.optimize(self, optimizer)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: rate(self.config, n))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        """As the strategy's own, which does not return the norm."""
        most, trained = gradient_clip_val or math.inf, parameters_of(optimizer)
        self.log("grad_norm", clip_grad_norm_(self, most, parameters=trained))

    def examples_an_epoch(self) -> float:
        return len(self.train_set)

    def _log_epoch(self, steps: int) -> None:
        """The passes over the data so far. Lightning would log its own count, which is the step."""
        self.log("epoch", steps * self.config.data.batch_size / self.examples_an_epoch())

    def on_validation_epoch_end(self) -> None:
        self._log_epoch(self.global_step)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """Seeds dropout and router noise by the step, so that a resumed run draws the same."""
        self._log_epoch(self.global_step + 1)
        place = f"{self.config.seed} {self.global_step} {batch_idx} {self.global_rank}"
        seed = random.Random(place).getrandbits(63)
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def on_train_batch_end(self, *_: Any) -> None:
        optimizer = self.trainer.optimizers[0]
        if isinstance(optimizer, ZeroOneAdam) and self.global_step == self.trainer.max_steps:
            optimizer.synchronize()

    def on_save_checkpoint(self, contents: dict[str, Any]) -> None:
        contents[checkpoint.KEY] = checkpoint.describe(self.config) | self.describe()

    def on_load_checkpoint(self, contents: dict[str, Any]) -> None:
        """Starts Lightning's loops afresh at the saved step, or they would go on within it."""
        del contents["loops"]
        step, loop = contents["global_step"], self.trainer.fit_loop.epoch_loop
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
        loop.batch_progress.total.ready = step * self.trainer.accumulate_grad_batches
        loop._batches_that_stepped = step
