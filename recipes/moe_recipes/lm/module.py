"""The LightningModule: data, loss and optimizer."""

import dataclasses
import math
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from moe_backends.xpu import ipex
from moe_integrations.optim import ZeroOneAdam
from moe_recipes.lm.checkpoint import KEY, describe
from moe_recipes.lm.config import LMConfig
from moe_recipes.lm.data import IGNORED, RandomWindows, consecutive_windows, load_bytes
from moe_recipes.lm.model import Decoder
from moe_recipes.lm.optimizer import build_optimizer


class LanguageModel(pl.LightningModule):
    def __init__(self, config: LMConfig) -> None:
        super().__init__()
        self.config = config
        self.train_tokens, self.val_tokens = load_bytes(config.data.path, config.data.context)
        self.decoder = Decoder(config.model)

    def train_dataloader(self) -> DataLoader[Any]:
        """An epoch is one step, so the batches are the same on any devices and after a resume."""
        data, seed = self.config.data, self.config.seed
        windows = RandomWindows(
            self.train_tokens, data.context, data.batch_size, seed, lambda: self.global_step
        )
        return DataLoader(windows, data.batch_size)

    def val_dataloader(self) -> DataLoader[Any]:
        windows = consecutive_windows(self.val_tokens, self.config.data.context)
        return DataLoader(TensorDataset(*windows), self.config.data.batch_size)

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Nats for each target that is not ignored."""
        logits = self.decoder(inputs).flatten(0, 1)
        return F.cross_entropy(logits, targets.flatten(), ignore_index=IGNORED)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        loss = self.loss(*batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self.log("val_loss", self.loss(*batch), batch_size=int((batch[1] != IGNORED).sum()))

    def configure_optimizers(self) -> Any:
        optimizer = build_optimizer(self.config, self)
        if self.config.trainer.ipex:
            optimizer = ipex.optimize(self.decoder, optimizer)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: self.rate(step))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def rate(self, step: int) -> float:
        """A linear warm-up, then a cosine down to a tenth."""
        warmup, steps = self.config.optimizer.warmup_steps, self.config.trainer.max_steps
        if step <= warmup:
            return (step + 1) / (warmup + 1)
        return 0.55 + 0.45 * math.cos(math.pi * (step - warmup) / (steps - warmup))

    def on_train_end(self) -> None:
        if isinstance(optimizer := self.trainer.optimizers[0], ZeroOneAdam):
            optimizer.synchronize()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[KEY] = describe(dataclasses.asdict(self.config.model), self.config.data.context)
