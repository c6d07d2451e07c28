"""A trainer's losses and gradients, as one process would have them."""

import functools
import math
from typing import Any

import torch
from accelerate.data_loader import BatchSamplerShard
from torch import Tensor, nn
from transformers import TrainerCallback

from moe_integrations._patching import Around, Stock, patch
from moe_integrations._toolkit.layers import add_aux_loss, end_balance_step, last_aux_loss
from moe_integrations._toolkit.training import GradientSync, clip_grad_norm_, rebalance
from moe_integrations.huggingface.counting import counting_rows
from moe_integrations.huggingface.trainer.sharding import Sharding

_NO_LABEL = -100


class Steps(Sharding):
    # An epoch's last batch, if it was filled up, and the share of its rows that are real.
    _filled_up: tuple[object, float] = None, 1
    _evaluating = False
    current_gradient_accumulation_steps = 1

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        patch(self.accelerator, backward=Around(self._backward))
        self.add_callback(_AfterStep(self.moe_options.rebalance_every))
        if self.label_smoother is not None and self._loss_shifts_labels:
            # Trainer goes by a list of class names, which lacks those of upcycling and FSDP2.
            self.label_smoother: Any = functools.partial(self.label_smoother, shift_labels=True)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """Trainer multiplies a loss by the number of ranks, and a model's balance loss with it.

        Dividing the count of labels instead does the same for the cross-entropy alone.
        """
        if num_items_in_batch is not None and self.args.average_tokens_across_devices:
            num_items_in_batch = num_items_in_batch / self.args.world_size
        with patch(self.args, average_tokens_across_devices=False):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        batch, real_share = self._filled_up
        with counting_rows(real_share if inputs is batch else 1):
            return super().training_step(model, inputs, *args, **kwargs)

    def _evaluation_loss(
        self,
        compute_loss: Stock,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """Collective. The loss of the ranks' joint batch, where TRL would take each rank's mean."""
        count = self._get_num_items_in_batch([inputs], self.args.device)
        batch, real_share = self._filled_up
        with (
            counting_rows(real_share if inputs is batch else 1),
            patch(self, current_gradient_accumulation_steps=1),
        ):
            result = compute_loss(
                model,
                inputs,
                return_outputs=return_outputs,
                num_items_in_batch=count if num_items_in_batch is None else num_items_in_batch,
            )
        if inputs is not batch:
            return result
        # Trainer gives each row its rank's loss, and then cuts off the repeated rows.
        mean = self.accelerator.reduce(result[0] if return_outputs else result, "mean")
        return (mean, result[1]) if return_outputs else mean

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with patch(self, _evaluating=True):
            return super().evaluation_loop(*args, **kwargs)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """Collective. The rows that fill up an epoch's last batch lose their labels."""
        count = super()._get_num_items_in_batch(batch_samples, device)
        rows = self._real_rows()
        if count is None or rows is None or not self.args.average_tokens_across_devices:
            return count
        last = batch_samples[-1]
        real_labels = _labels_of_rows(last, *rows)
        for key in last.keys() & {"labels", "shift_labels"}:
            last[key] = last[key].clone(memory_format=torch.contiguous_format)
            last[key].view(-1)[real_labels:] = _NO_LABEL
        self._filled_up = last, real_labels / last["labels"].numel()
        return super()._get_num_items_in_batch(batch_samples, device)

    def _real_rows(self) -> tuple[int, int] | None:
        """How many rows here are new, of how many, if the latest batch repeats some on any rank."""
        state = self.accelerator.gradient_state
        shard = state.active_dataloader if state.end_of_dataloader else None
        while shard is not None and not isinstance(shard, BatchSamplerShard):
            shard = getattr(shard, "batch_sampler", None)
        if shard is None or shard.num_processes == 1 or shard.drop_last or not shard.batch_size:
            return None
        rows = shard.batch_size // (shard.num_processes if shard.split_batches else 1)
        left = len(shard.batch_sampler.sampler) % (rows * shard.num_processes)
        return (min(max(left - shard.process_index * rows, 0), rows), rows) if left else None

    def _backward(self, _: object, stock: Stock, loss: Tensor, **kwargs: Any) -> None:
        """The loss has been divided for accumulation by now, but not scaled for fp16."""
        scale = 1 / self.current_gradient_accumulation_steps
        stock(add_aux_loss(self.model, loss, scale=scale), **kwargs)

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        return self._clip(self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor:
        return self._clip(math.inf) if grad_norm is None else grad_norm

    def _clip(self, max_norm: float) -> Tensor:
        if self.accelerator.scaler is not None and self.args.world_size > 1:
            GradientSync(self.model).spread_overflow([self.optimizer])
        self.accelerator.unscale_gradients()
        return clip_grad_norm_(self.model, max_norm)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and (aux_loss := last_aux_loss(self.model)) is not None:
            logs.setdefault("aux_loss", aux_loss.item())
        super().log(logs, start_time)


def _labels_of_rows(batch: Any, first: int, rows: int) -> int:
    """How many elements of the labels belong to the `first` of the batch's `rows` examples."""
    labels, positions = batch["labels"], batch.get("position_ids")
    if first in (0, rows) or len(labels) > 1 or positions is None:
        return labels.numel() * first // rows
    # With `padding_free` they are one row. If each is packed too, their ends cannot be told.
    starts = (positions.flatten() == 0).nonzero().flatten()
    return int(starts[first]) if len(starts) == rows else labels.numel()


class _AfterStep(TrainerCallback):
    def __init__(self, rebalance_every: int) -> None:
        self.rebalance_every = rebalance_every

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        end_balance_step(kwargs["model"])
        if self.rebalance_every and state.global_step % self.rebalance_every == 0:
            rebalance(kwargs["model"], kwargs["optimizer"].optimizer, None, {})
