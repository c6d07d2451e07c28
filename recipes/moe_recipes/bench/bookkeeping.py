"""What `MoEStrategy`'s own work costs in a step of the `lm` recipe, on two ranks."""

import time
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import torch.distributed as dist

from moe_backends._torch import collectives_so_far
from moe_integrations.lightning import MoEStrategy
from moe_recipes.lm.module import LanguageModel
from moe_recipes.train import compose_recipe
from moe_recipes.training.run import quieten_lightning


def measure(steps: int, backend: str) -> None:
    quieten_lightning()
    config = compose_recipe(["optimizer=adamw"])
    config.accelerator.backend = backend
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=MoEStrategy(start_method="spawn"),
        max_steps=steps,
        gradient_clip_val=config.trainer.gradient_clip_val,
        limit_val_batches=0,
        callbacks=[_Stopwatch()],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(LanguageModel(config))


class _Stopwatch(pl.Callback):
    """Times the strategy's meetings with their collectives, from when both ranks have come."""

    def setup(self, *_: Any, **__: Any) -> None:
        quieten_lightning()  # In each spawned rank.

    def on_train_start(self, trainer: Any, _: pl.LightningModule) -> None:
        self.own, self.collectives = 0.0, 0
        self.steps: list[tuple[float, float, int]] = []
        lockstep = trainer.strategy._lockstep
        lockstep._begin, lockstep._meet = self._timed(lockstep._begin), self._timed(lockstep._meet)
        lockstep.weight = self._timed(lockstep.weight, meeting=False)

    def _timed(self, function: Callable[..., Any], meeting: bool = True) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            if meeting:
                dist.barrier()
            start, before = time.perf_counter(), collectives_so_far(dist.group.WORLD)
            result = function(*arguments)
            self.own += time.perf_counter() - start
            self.collectives += collectives_so_far(dist.group.WORLD) - before
            return result

        return timed

    def on_train_batch_start(self, *_: Any) -> None:
        self.steps.append((time.perf_counter(), self.own, self.collectives))

    def on_train_end(self, trainer: pl.Trainer, _: pl.LightningModule) -> None:
        warm = self.steps[len(self.steps) // 5 :]
        step, own, collectives = (
            (b - a) / (len(warm) - 1) for a, b in zip(warm[0], warm[-1], strict=True)
        )
        trainer.print(
            f"A step takes {1000 * step:.1f} ms. The strategy's batch weights, filler checks and "
            f"logs take {1000 * own:.2f} ms ({own / step:.1%}), in {collectives:.0f} collectives."
        )
