"""Takes all ranks through each batch together, whatever batches each has.

In training, a rank that has run dry runs a filler batch with weight 0. In validation and test it
runs no user code, and serves its experts. In prediction the ranks run freely and serve at the end.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ProgressBar

from moe_backends._torch import tree_leaves, tree_map_only
from moe_backends.records import widest_dtype
from moe_integrations._patching import patch
from moe_integrations._toolkit.layers import weighted_later
from moe_integrations._toolkit.ranks import Layout, device_of, from_every_rank
from moe_integrations._toolkit.training import (
    filler_step,
    find_wrong_weight,
    rebalance,
    replicas_agree,
    rows_in,
    serve_experts,
)
from moe_integrations.lightning.loaders import Filler
from moe_integrations.lightning.metrics import StepLogs, metrics_of_any_ranks, metrics_unchanged

_STAGES = ("train", "validation", "test")
_UNEVEN_COMBINATION = (
    "Combined loaders run dry at different batches on a rank, so a sample would be lost or "
    "repeated. Give them equally many batches on all ranks, as MoEStrategy(pad_samplers=True) does"
)


class Lockstep(pl.Callback):
    """`MoEStrategy` puts this before all other callbacks, for the length of a run."""

    def __init__(
        self, trainer: Any, layout: Layout, count: Callable[[Any], Any], rebalance_every: int
    ) -> None:
        self._weight, self.is_filler = 1.0, False
        self._counting: tuple[float, torch.Tensor, Any] | None = None
        self._trainer, self._module = trainer, trainer.lightning_module
        self._layout, self._count, self._rebalance_every = layout, count, rebalance_every
        self._logs = StepLogs(self._module)
        self._batch, self._step, self._serving = (contextlib.ExitStack() for _ in range(3))
        self._wait_for_all: Callable[[], None] | None = None
        self._someone_is_dry, self._global_step = False, 0
        self._next_drift_check = 1
        self._signal: tuple[Any, ...] | None = None
        self._requeue = trainer._signal_connector._slurm_sigusr_handler_fn

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """Inside, the places where Lightning has no hook are patched."""
        trainer, module = self._trainer, self._module
        plugin, signals = trainer.precision_plugin, trainer._signal_connector
        convert, log = plugin.convert_input, torch.compiler.disable(self._logs.log)
        ends = {f"on_{stage}_batch_end": self._then_finish(stage) for stage in _STAGES}
        with (
            patch(plugin, convert_input=lambda batch: convert(self._begin(batch))),
            patch(signals, _slurm_sigusr_handler_fn=self._put_off),
            patch(module, log=log, **ends),
            metrics_of_any_ranks(module, self._layout.group("data"), self.before_collective),
            patch(*(c for c in trainer.callbacks if hasattr(c, "log")), log=log),
        ):
            yield

    def before_collective(self) -> None:
        """Serves until every rank is here. Raises if one never will be."""
        if self._wait_for_all is None:
            return
        if self._someone_is_dry:
            raise ValueError(
                "A collective inside this step would hang, because not every rank has a batch. "
                "Move it to the end of the epoch, or use MoEStrategy(pad_samplers=True)"
            )
        self._wait_for_all()

    def _begin(self, marked: Any) -> Any:
        """Collective. It sees a batch before any hook does, and starts to add up the counts."""
        if self._trainer.predicting:
            return marked
        marks = [isinstance(leaf, Filler) for leaf in tree_leaves(marked) if leaf is not None]
        self.is_filler, self._global_step = any(marks), self._trainer.global_step
        batch = tree_map_only(Filler, lambda f: f.batch, marked) if self.is_filler else marked
        rows = 0 if self.is_filler else _rows_in(batch)
        own = float(self._count(batch)) if self._trainer.training and not self.is_filler else rows
        mixed = self.is_filler and not all(marks)
        flags, device = [own, self.is_filler, mixed], device_of(None)
        totals = torch.tensor(flags, dtype=widest_dtype(device), device=device)
        self._counting = own, totals, dist.all_reduce(totals, async_op=True)
        self._logs.rows = rows

        if self._trainer.training:
            self._step.enter_context(weighted_later(self._module, self.weight))
            if self.is_filler:
                self._step.enter_context(filler_step(self._module))
                self._batch.enter_context(metrics_unchanged(self._module))
        else:
            self.weight()  # Also tells whether any rank is dry, which the step may need to know.
            if self.is_filler:
                self._hide_batch_from_hooks()
        return batch

    def weight(self) -> float:
        """This rank's share of the batch, times the ranks. It arrives during the forward pass."""
        if self._counting is not None:
            (own, totals, work), self._counting = self._counting, None
            work.wait()
            total, dry, any_mixed = totals.tolist()
            if any_mixed:
                raise ValueError(_UNEVEN_COMBINATION)
            self._weight = self._trainer.world_size * own / total if total else 0.0
            self._someone_is_dry = dry > 0
        return self._weight

    def _hide_batch_from_hooks(self) -> None:
        names = [f"on_{stage}_batch_{edge}" for stage in _STAGES[1:] for edge in ("start", "end")]
        silent = dict.fromkeys(names, lambda *_, **__: None)
        others = (c for c in self._trainer.callbacks if not isinstance(c, ProgressBar | Lockstep))
        self._batch.enter_context(patch(*others, **silent))
        starts = {name: hook for name, hook in silent.items() if name.endswith("start")}
        self._batch.enter_context(patch(self._module, **starts))

    def _meet(self) -> list[tuple[Any, ...]]:
        """Collective. Merges the logs so far, and returns the signals that any rank has had."""
        if self._wait_for_all is not None:
            self._wait_for_all()
        self.weight()
        entries = self._logs.take()
        speaks = not self.is_filler and self._layout.position % self._layout.tensor_parallel == 0
        messages = from_every_rank((entries if speaks else [], self._signal), None)
        self._logs.publish([theirs for theirs, _ in messages])
        return [signal for _, signal in messages if signal is not None]

    def on_train_batch_end(self, *_: Any) -> None:
        """It runs before the other callbacks, which may read the logs or save the buffers."""
        self._step.close()
        self._meet()

    def _then_finish(self, stage: str) -> Callable[..., None]:
        """The module's hook is the last of a batch, so the batch ends after it."""
        hook = getattr(self._module, f"on_{stage}_batch_end")

        def finish(*arguments: Any, **keywords: Any) -> None:
            if stage == "train" or not self.is_filler:
                hook(*arguments, **keywords)
            self._step.close()
            signals = self._meet()
            self._batch.close()
            self._logs.rows, self.is_filler, self._someone_is_dry = None, False, False
            if self._trainer.global_step > self._global_step:
                self._look_for_drift()
            every = self._rebalance_every
            if every and self._trainer.global_step // every > self._global_step // every:
                rebalance(self._module, self._trainer.optimizers, None, {})
            if signals and self._trainer.global_step > self._global_step:
                self._signal = None
                self._requeue(*signals[0])

        return finish

    def _look_for_drift(self) -> None:
        """Collective. Code that reads one rank's expert gradients makes dense copies differ."""
        step = self._trainer.global_step
        if step < self._next_drift_check or self._trainer.strategy._ddp_comm_hook:
            return  # A hook may let the copies differ on purpose, as local SGD does.
        if not replicas_agree(self._trainer.optimizers):
            return
        self._next_drift_check = 2 * step
        if find_wrong_weight(self._module, with_experts=False):
            raise ValueError(
                "The dense weights differ between ranks. torch's clip_grad_norm_ sees only one "
                "rank's experts; use self.clip_gradients or moe_integrations.clip_grad_norm_"
            )

    def _put_off(self, signal: int, _: object) -> None:
        """SLURM's signal saves a checkpoint, a collective. It waits for the next optimizer step."""
        self._signal = (signal, None)

    def on_train_start(self, *_: Any) -> None:
        loaders = tree_leaves(self._trainer.train_dataloader)
        lengths = {tuple(getattr(loader, "rank_lengths", ())) for loader in loaders}
        if len(lengths) > 1 and any(len(set(by_rank)) > 1 for by_rank in lengths):
            raise ValueError(_UNEVEN_COMBINATION)

    def on_train_epoch_end(self, *_: Any) -> None:
        """A hook may have ended the epoch in the middle of a batch."""
        self._step.close()
        self._batch.close()
        self._logs.rows, self.is_filler = None, False

    def _start_serving(self, *_: Any) -> None:
        model = self._trainer.model or self._module
        self._wait_for_all = self._serving.enter_context(serve_experts(model))
        if self._trainer.predicting:
            loaders = tree_leaves(self._trainer.predict_dataloaders)
            lengths = [set(getattr(loader, "rank_lengths", [0])) for loader in loaders]
            self._someone_is_dry = any(len(values) > 1 or None in values for values in lengths)

    def _stop_serving(self, *_: Any) -> None:
        self._wait_for_all, self._someone_is_dry = None, False
        self._serving.close()

    on_validation_epoch_start = on_test_epoch_start = on_predict_epoch_start = _start_serving  # type: ignore[assignment]
    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _stop_serving  # type: ignore[assignment]

    def on_exception(self, _: pl.Trainer, __: pl.LightningModule, exception: BaseException) -> None:
        """Ends the batch and the serving, which tells the other ranks of the error."""
        self._wait_for_all = None
        for stack in (self._step, self._batch, self._serving):
            stack.__exit__(type(exception), exception, exception.__traceback__)


def _rows_in(batch: Any) -> int:
    """A batch's weight in the means of logs. One with no rows, such as a number, counts as 1."""
    try:
        return rows_in(batch)
    except ValueError:
        return 1
