"""What happens between a run's steps: progress, checkpoints, and stopping at a signal."""

import math
import re
import signal
import time
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from tqdm import tqdm

from moe_integrations import routing_stats
from moe_integrations.lightning.callbacks import routing_metrics
from moe_recipes.files import remove
from moe_recipes.signals import STOP_SIGNALS
from moe_recipes.training.checkpoint import read
from moe_recipes.training.config import TrainerConfig
from moe_recipes.training.divergence import require_finite, require_finite_state


class Progress(pl.Callback):
    """Shows the steps, logs their rate and speed, and stops at a loss that is not finite.

    Validation and saving are not timed.
    """

    def __init__(self, tokens_a_step: int) -> None:
        self.tokens_a_step, self.seconds, self.steps = tokens_a_step, 0.0, 0
        self.validation: dict[str, float] = {}
        self._started, self._step, self._last_logged = 0.0, 0, (0.0, 0)
        self._bar = tqdm(disable=True)

    @property
    def tokens_per_second(self) -> float:
        return self.tokens_a_step * self.steps / self.seconds

    def on_train_start(self, trainer: pl.Trainer, _: pl.LightningModule) -> None:
        self._step, hidden = trainer.global_step, not trainer.is_global_zero
        self._bar = tqdm(
            total=trainer.max_steps,
            initial=self._step,
            unit="step",
            mininterval=0.5,
            disable=hidden,
        )

    def on_train_batch_start(
        self, trainer: pl.Trainer, module: pl.LightningModule, *_: Any
    ) -> None:
        module.log("lr", trainer.optimizers[0].param_groups[0]["lr"])
        self._started = time.perf_counter()

    def on_train_batch_end(self, trainer: Any, module: pl.LightningModule, *_: Any) -> None:
        self.seconds += time.perf_counter() - self._started
        loss = float(trainer.callback_metrics["loss"])
        if trainer.scaler is None:  # fp16 may overflow now and then, and the step is skipped.
            require_finite("loss", loss, self._step + 1)
        if trainer.global_step == self._step:  # Gradients are being accumulated.
            return
        self._step, self.steps = trainer.global_step, self.steps + 1
        # Lightning then logs and validates, whatever the intervals.
        trainer.should_stop = self._step == trainer.max_steps
        if trainer.should_stop or self._step % trainer.log_every_n_steps == 0:
            (seconds, steps), self._last_logged = self._last_logged, (self.seconds, self.steps)
            tokens = self.tokens_a_step * (self.steps - steps)
            module.log("tokens_per_second", tokens / (self.seconds - seconds))
            module.log_dict(routing_metrics(routing_stats(module)))
        self._bar.set_postfix({"loss": loss} | self.validation, refresh=False)
        self._bar.update()

    def on_validation_end(self, trainer: pl.Trainer, _: pl.LightningModule) -> None:
        prefix = "initial_" if trainer.sanity_checking else ""
        for name, value in trainer.callback_metrics.items():
            if name.startswith("val_"):
                self.validation[prefix + name] = float(value)
                require_finite(name, self.validation[prefix + name], trainer.global_step)

    def on_train_end(self, *_: Any) -> None:
        self._bar.close()

    on_exception = on_train_end  # type: ignore[assignment]


class Checkpoints(pl.Callback):
    """Saves now and then, after the last step, and after the step in which any rank has a signal.

    Saving is a collective, so a signal's handler only takes note. Lightning's own handler of
    SIGTERM, which this replaces for the length of the run, starts a collective on one rank.
    """

    def __init__(self, path: Path, options: TrainerConfig) -> None:
        self.path, self.options = path, options
        self._signalled, self._saved_step = False, 0
        self._best_loss, self._is_best = math.inf, False

    def state_dict(self) -> dict[str, Any]:
        return {"best_loss": self._best_loss}

    def on_fit_start(self, *_: Any) -> None:
        """The best may be later than the checkpoint that is resumed, so its own file is asked."""
        if self.options.keep_best and (best := self.path.with_name("best.ckpt")).exists():
            self._best_loss = read(best)["callbacks"][self.state_key]["best_loss"]

    def on_validation_end(self, trainer: pl.Trainer, _: pl.LightningModule) -> None:
        loss = float(trainer.callback_metrics["val_loss"])
        if self.options.keep_best and loss < self._best_loss and not trainer.sanity_checking:
            self._best_loss, self._is_best = loss, True

    def _take_signals(self, trainer: pl.Trainer, _: pl.LightningModule) -> None:
        self._saved_step = trainer.global_step
        for number in STOP_SIGNALS:
            signal.signal(number, self._take_note)

    on_sanity_check_start = on_train_start = _take_signals  # type: ignore[assignment]

    def _take_note(self, *_: Any) -> None:
        self._signalled = True

    def on_train_epoch_end(self, trainer: pl.Trainer, _: pl.LightningModule) -> None:
        trainer.should_stop |= trainer.strategy.reduce_boolean_decision(self._signalled, all=False)
        step, options = trainer.global_step, self.options
        if step == self._saved_step:
            return
        due = trainer.should_stop or step % options.checkpoint_every == 0
        names = [f"step-{step}.ckpt"] * (options.keep_checkpoints > 1) + [self.path.name]
        names = ["best.ckpt"] * self._is_best + (names if due else [])
        if names:
            require_finite_state(trainer)
            for name in names:
                trainer.save_checkpoint(self.path.with_name(name))
            self._saved_step, self._is_best = step, False
        if due and options.keep_checkpoints > 1 and trainer.is_global_zero:
            self._remove_the_oldest(step)

    def _remove_the_oldest(self, step: int) -> None:
        """Those of later steps are another branch of the run, and stay."""
        found = (
            re.fullmatch(r"step-(\d+)\.ckpt", path.name) for path in self.path.parent.iterdir()
        )
        steps = sorted(int(match[1]) for match in found if match and int(match[1]) <= step)
        for old in steps[: -self.options.keep_checkpoints]:
            remove(self.path.with_name(f"step-{old}.ckpt"))
