"""Adds the auxiliary loss, with no change to the LightningModule."""

import contextlib
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
from torch import Tensor, nn

from moe_integrations._patching import patch
from moe_integrations.layer.aux_loss import add_aux_loss, balance_on_step
from moe_integrations.layer.base import layers_in
from moe_integrations.layer.moe import MoE
from moe_integrations.layer.observe import routing_stats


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
            reached = module if module.automatic_optimization else _layers_under(loss, module)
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
        layers, stats = layers_in(pl_module, MoE), routing_stats(pl_module)
        if stats and not trainer.barebones:
            weighted = (
                layers[name].balance_weight * own["losses"]["balance"]
                + layers[name].z_weight * own["losses"].get("z", 0)
                for name, own in stats.items()
            )
            pl_module.log("aux_loss", self._factor * sum(weighted))

    def on_train_end(self, *_: Any) -> None:
        self._training.close()

    def on_exception(self, *_: Any) -> None:
        self._training.close()


def _layers_under(loss: Tensor, module: nn.Module) -> nn.Module:
    """The MoE layers that `loss` depends on. A GAN's step has a loss that skips the generator."""
    waiting, seen, ledgers = [loss.grad_fn], set(), set()
    while waiting:
        node: Any = waiting.pop()
        if node is not None and node not in seen:
            if "Checkpoint" in node.name() or "Compiled" in node.name():  # They hide their insides.
                return module
            seen.add(node)
            ledgers.add(getattr(node, "ledger", None))
            waiting += [parent for parent, _ in node.next_functions]
    return nn.ModuleList(m for m in layers_in(module, MoE).values() if m.ledger in ledgers)
