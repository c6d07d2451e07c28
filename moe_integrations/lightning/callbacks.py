"""Callbacks that work under any strategy."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor, nn

from moe_integrations._checks import check_int
from moe_integrations._patching import patch
from moe_integrations._toolkit.layers import (
    RoutedLayer,
    add_aux_loss,
    balance_on_step,
    last_aux_loss,
    layers_under,
    routed_layers,
    routing_stats,
)
from moe_integrations._toolkit.training import find_wrong_weight, replicas_agree

_COLLAPSED_SHARE = 0.9  # Of all assignments, on the k busiest experts.
_DEAD_AFTER = 20  # Assignments that an expert would have had at an even load.
_PIXELS = 12


class AuxLoss(pl.Callback):
    """Adds the auxiliary loss in each backward pass, logs it as "aux_loss", and ends balance steps.

    `MoEStrategy` brings one of its own unless the trainer has one.

    Args:
        schedule: from the global step to a factor on the layers' weights.
    """

    def __init__(self, schedule: Callable[[int], float] | None = None) -> None:
        self.schedule, self._factor = schedule, 1.0
        self._training = contextlib.ExitStack()

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        scale_and_announce = trainer.precision_plugin.pre_backward

        def pre_backward(loss: Tensor, module: pl.LightningModule) -> Tensor:
            # Lightning has divided the loss for accumulation by now, but not scaled it for fp16.
            scale = self._factor / trainer.accumulate_grad_batches
            reached = module if module.automatic_optimization else layers_under(loss, module)
            return scale_and_announce(add_aux_loss(reached, loss, scale=scale), module)

        self._training.enter_context(patch(trainer.precision_plugin, pre_backward=pre_backward))
        for optimizer in trainer.optimizers:
            self._training.enter_context(balance_on_step(pl_module, optimizer))

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any) -> None:
        if self.schedule is not None:
            self._factor = float(self.schedule(trainer.global_step))

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any
    ) -> None:
        if not trainer.barebones and (loss := last_aux_loss(pl_module)) is not None:
            pl_module.log("aux_loss", self._factor * loss)

    def on_train_end(self, *_: Any) -> None:
        self._training.close()

    on_exception = on_train_end  # type: ignore[assignment]


class ReplicaCheck(pl.Callback):
    """Raises unless copies of a parameter agree on all ranks, and different experts differ.

    It looks when training, validation or testing starts, and every `every_n_steps` optimizer steps.
    """

    def __init__(self, every_n_steps: int = 500) -> None:
        check_int("every_n_steps", every_n_steps)
        self.every_n_steps, self._last_step = every_n_steps, 0

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any
    ) -> None:
        if trainer.global_step - self._last_step >= self.every_n_steps:
            self._check(trainer, pl_module)

    def _check(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if replicas_agree(trainer.optimizers):
            self._last_step = trainer.global_step
            if fault := find_wrong_weight(pl_module, with_experts=True):
                raise ValueError(f"{fault}. Use Trainer(strategy=MoEStrategy())")

    on_train_start = on_validation_start = on_test_start = _check


class RoutingMonitor(pl.Callback):
    """Logs "routing/<layer>/..." each step: `max_load`, `entropy`, `drop_rate` and the losses.

    Every `every_n_steps` optimizer steps it draws those steps' load, by layer and expert, where the
    logger takes images. It warns once for each layer with dead experts or a collapsed router.
    """

    def __init__(self, every_n_steps: int = 100) -> None:
        check_int("every_n_steps", every_n_steps)
        self.every_n_steps, self._last_step = every_n_steps, 0
        self._counts: dict[str, Tensor] = {}
        self._warned: set[tuple[str, str]] = set()

    def on_train_start(self, trainer: pl.Trainer, _: pl.LightningModule) -> None:
        self._last_step, self._counts = trainer.global_step, {}

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any
    ) -> None:
        every = routing_stats(pl_module)
        for name, stats in every.items():
            self._counts[name] = self._counts.get(name, 0) + stats["counts"]
        pl_module.log_dict(routing_metrics(every))
        if trainer.global_step - self._last_step >= self.every_n_steps:
            if trainer.is_global_zero and self._counts:
                self._look_for_trouble(routed_layers(pl_module))
                _log_image(trainer, heat_map(list(self._counts.values())))
            self.on_train_start(trainer, pl_module)

    def _look_for_trouble(self, layers: dict[str, RoutedLayer]) -> None:
        for name, counts in self._counts.items():
            k, total = layers[name].top_k, int(counts.sum())
            if total < _DEAD_AFTER * len(counts):
                continue
            if dead := (counts == 0).nonzero()[:, 0].tolist():
                self._warn(name, "dead", f"experts {dead} got no token")
            share = counts.topk(k).values.sum() / total if len(counts) >= 2 * k else 0
            if share > _COLLAPSED_SHARE:
                self._warn(name, "collapsed", f"the router collapsed: {k} experts got {share:.0%}")

    def _warn(self, layer: str, kind: str, what: str) -> None:
        if (layer, kind) not in self._warned:
            self._warned.add((layer, kind))
            advice = "Try a larger balance_weight, or a smaller learning rate"
            steps = self.every_n_steps
            warnings.warn(f"In {layer!r}, {what} in {steps} steps. {advice}.", stacklevel=2)


def routing_metrics(every: dict[str, dict[str, Any]]) -> dict[str, Tensor]:
    """What is logged of `routing_stats`."""
    metrics: dict[str, Tensor] = {}
    for name, stats in every.items():
        counts = stats["counts"]
        values = {f"{kind}_loss": loss for kind, loss in stats["losses"].items()}
        values["max_load"] = _load(counts).max()
        values |= {"entropy": stats["entropy"]} if "entropy" in stats else {}
        values["drop_rate"] = stats["drops"] / counts.sum().clamp(min=1)
        metrics |= {f"routing/{name}/{key}": value for key, value in values.items()}
    return metrics


def _load(counts: Tensor) -> Tensor:
    """Each expert's load, where 1 is an even share."""
    return counts * len(counts) / counts.sum().clamp(min=1)


def heat_map(counts_by_layer: list[Tensor]) -> Tensor:
    """RGB [3, layers, experts], enlarged: blue for no load, white for even, red for double."""
    loads = [_load(counts.cpu()).clamp(max=2) for counts in counts_by_layer]
    excess = nn.utils.rnn.pad_sequence(loads, batch_first=True, padding_value=1) - 1
    image = torch.stack([1 + excess.clamp(max=0), 1 - excess.abs(), 1 - excess.clamp(min=0)])
    return image.repeat_interleave(_PIXELS, 1).repeat_interleave(_PIXELS, 2)


def _log_image(trainer: pl.Trainer, image: Tensor) -> None:
    for logger in trainer.loggers:
        if hasattr(logger, "log_image"):  # Weights & Biases
            logger.log_image("routing/load", [image], step=trainer.global_step)
        elif add_image := getattr(getattr(logger, "experiment", None), "add_image", None):
            add_image("routing/load", image, trainer.global_step)  # TensorBoard
