"""The callback that keeps a run's record."""

import contextlib
import time
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor

from moe_integrations import expert_ranks, record_routing, routing_stats
from moe_integrations.layer.observe import routed_layers
from moe_recipes.report.record import Record, Window
from moe_recipes.training.callbacks import Progress
from moe_recipes.training.preferences import preferred_tokens

_WRITE_EVERY_SECONDS = 30
_SAMPLE_TOKENS = 2**16  # Of rank 0's share of a validation.


class Recorder(pl.Callback):
    """Keeps `record.json` in `folder`. It must come after `progress`, whose clock it reads.

    The record also travels in the checkpoint, so a resumed run has every step once.
    """

    def __init__(self, folder: Path, progress: Progress) -> None:
        self.folder, self.progress, self.record = folder, progress, Record()
        self._step, self._seconds, self._next_write = 0, 0.0, 0.0
        self._sampling = contextlib.ExitStack()
        self._tokens: list[Tensor] = []
        self._ids: dict[str, list[Tensor]] = {}

    def state_dict(self) -> dict[str, Any]:
        return self.record.to_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.record = Record.from_dict(state_dict)

    def on_fit_start(self, trainer: Any, module: pl.LightningModule) -> None:
        self._layers = routed_layers(module)
        self.record.layers = list(self._layers)
        self._layout, self._owners = trainer.strategy.layout, expert_ranks(module)
        self.record.use_layout(self._layout.expert_parallel, self._layout.expert_slices)

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any) -> None:
        self._step, self._seconds = trainer.global_step + 1, self.progress.seconds

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if not trainer.is_global_zero:
            return
        counts, drops = self._last_batch(trainer.lightning_module)
        before, self._owners = self._owners, expert_ranks(trainer.lightning_module)
        by_rank = np.zeros((len(counts), self._layout.expert_parallel), np.int64)
        for row, own, name in zip(by_rank, counts, self._layers, strict=True):
            owners = np.asarray(self._owners.get(name, [0] * len(own)))  # Unless it can be sharded.
            np.add.at(row, owners, own[: len(owners)])
        batch = Window(
            step=self._step,
            batches=1,
            seconds=self.progress.seconds - self._seconds,
            tokens=self.progress.tokens_a_step // trainer.accumulate_grad_batches,
            loss=float(trainer.callback_metrics["loss"]),
            drops=drops,
            counts=counts,
            by_rank=by_rank,
            moves=sum(int((now != before[name]).sum()) for name, now in self._owners.items()),
        )
        self.record.add(batch)
        if time.monotonic() >= self._next_write:
            self._write()

    def _last_batch(self, module: pl.LightningModule) -> tuple[np.ndarray, int]:
        """All ranks' assignments [layers, experts], and how many were dropped."""
        stats = routing_stats(module)
        experts = max((layer.num_experts for layer in self._layers.values()), default=0)
        counts = np.zeros((len(self._layers), experts), np.int64)
        for row, (name, layer) in zip(counts, self._layers.items(), strict=True):
            if name in stats:  # Text does not reach a layer that is for images.
                row[: layer.num_experts] = stats[name]["counts"].cpu()
        return counts, int(sum(layer["drops"] for layer in stats.values()))

    @rank_zero_only
    def on_validation_start(self, _: Any, module: pl.LightningModule) -> None:
        self._ids = self._sampling.enter_context(record_routing(module))

    @rank_zero_only
    def on_validation_batch_end(self, _: Any, module: Any, __: Any, batch: Any, *___: Any) -> None:
        if self._sampled() < _SAMPLE_TOKENS:
            self._tokens.append(module.token_ids(batch).flatten())
        if self._sampled() >= _SAMPLE_TOKENS:
            self._sampling.close()

    def _sampled(self) -> int:
        return sum(map(len, self._tokens))

    @rank_zero_only
    def on_validation_end(self, trainer: pl.Trainer, module: Any) -> None:
        self._sampling.close()
        loss = float(trainer.callback_metrics["val_loss"])
        self.record.validation.append((trainer.global_step, loss))
        tokens, self._tokens = torch.cat(self._tokens).cpu(), []
        real, self.record.preferences = tokens >= 0, []
        for name, layer in self._layers.items():
            calls = self._ids.pop(name)  # Empty for a layer that text does not reach.
            ids = torch.cat(calls).cpu() if calls else torch.full((len(tokens), 1), -1)
            preferred = preferred_tokens(
                tokens[real], ids[real], layer.num_experts, module.token_text
            )
            self.record.preferences.append(preferred)

    @rank_zero_only
    def on_train_end(self, *_: Any) -> None:
        self._write()

    @rank_zero_only
    def on_exception(self, _: Any, __: Any, error: BaseException) -> None:
        if isinstance(error, InterruptedError):  # The record shows how the run came to diverge.
            self._write()

    def _write(self) -> None:
        self.record.write(self.folder)
        self._next_write = time.monotonic() + _WRITE_EVERY_SECONDS
