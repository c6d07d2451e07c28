"""For those who keep stock DDP or a strategy of their own: checks that it has done no harm."""

import hashlib
from collections import defaultdict
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor

from moe_integrations._checks import check_int
from moe_integrations.collectives.dtensors import is_dtensor
from moe_integrations.collectives.groups import from_every_rank
from moe_integrations.optim.base import replicas_agree
from moe_integrations.parallel.tensors import held_experts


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
        if not replicas_agree(trainer.optimizers):
            return
        self._last_step, held = trainer.global_step, held_experts(pl_module)
        own = {
            name: (held[id(p)].part if id(p) in held else None, _fingerprint(p))
            for name, p in pl_module.named_parameters()
            if not is_dtensor(p) and p.numel()
        }
        prints: dict[str, dict[Any, set[str | None]]] = defaultdict(lambda: defaultdict(set))
        for theirs in from_every_rank(own, None):
            for name, (part, fingerprint) in theirs.items():
                prints[name][part].add(fingerprint)
        for name, by_part in prints.items():
            alike = set.union(*by_part.values())
            if any(len(copies) > 1 for copies in by_part.values()):
                fault = "differs between ranks that should hold copies"
            elif len(by_part) > 1 and len(alike) == 1 and None not in alike:
                fault = "is the same on ranks that should hold different experts"
            else:
                continue
            raise ValueError(f"{name} {fault}. Use Trainer(strategy=MoEStrategy())")

    on_train_start = on_validation_start = on_test_start = _check


def _fingerprint(parameter: Tensor) -> str | None:
    """None for all zeros, as a bias may well be in every expert."""
    if not parameter.any():
        return None
    data = parameter.detach().cpu().contiguous().view(-1).view(torch.uint8)
    return hashlib.sha256(data.numpy().data).hexdigest()
