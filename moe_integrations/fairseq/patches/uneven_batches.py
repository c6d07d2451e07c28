"""Ranks that run out of data, or of memory, neither hang the others nor change the result."""

import contextlib
import functools
from typing import Any

import torch
from fairseq import checkpoint_utils
from fairseq.trainer import Trainer

from moe_integrations.fairseq.layer import moe_layers
from moe_integrations.fairseq.patching import Stock, is_sharded, patch
from moe_integrations.parallel.attributes import changed
from moe_integrations.parallel.serve import serve_experts


@patch(Trainer, "train_step", when=is_sharded)
def _train_past_dummies(stock: Stock, trainer: Trainer, samples: Any, *_: Any, **__: Any) -> Any:
    # If a rank's last batch is a dummy, fairseq forgets the size of all its batches.
    samples = sorted(samples, key=lambda sample: sample is not None and len(sample) > 0)
    with changed(trainer.task, train_step=functools.partial(_train_on, trainer.task.train_step)):
        return stock(trainer, samples, raise_oom=True)  # To go on would skip an exchange.


def _train_on(step: Stock, *args: Any, **kwargs: Any) -> tuple[Any, Any, dict[str, Any]]:
    """A dummy batch routes no token, and has size 0."""
    if not kwargs.get("ignore_grad") or "model" not in kwargs:
        return step(*args, **kwargs)
    with contextlib.ExitStack() as stack:
        for layer in moe_layers(kwargs["model"]):
            stack.enter_context(changed(layer, idle=True))
        loss, sample_size, output = step(*args, **kwargs)
    return loss, _nothing(sample_size), {key: _nothing(value) for key, value in output.items()}


def _nothing(value: Any) -> Any:
    return torch.zeros_like(value) if torch.is_tensor(value) else type(value)()


@patch(Trainer, "valid_step", when=is_sharded)
def _serve_in_validation(stock: Stock, trainer: Trainer, sample: Any, *_: Any, **__: Any) -> Any:
    """With --eval-bleu, each rank decodes for as long as its own sentences take."""
    step = trainer.task.valid_step

    def served(*args: Any, **kwargs: Any) -> Any:
        with serve_experts(trainer.model):
            return step(*args, **kwargs)

    with changed(trainer.task, valid_step=served):
        return stock(trainer, sample, raise_oom=True)


@patch(checkpoint_utils, "load_model_ensemble_and_task")
def _validate_past_empty_batches(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """`fairseq-validate` gives a rank with no data left an empty batch."""
    models, cfg, task = stock(*args, **kwargs)
    if any(map(moe_layers, models)):
        step = task.valid_step
        task.valid_step = lambda sample, *a, **k: step(sample, *a, **k) if sample else (0, 0, {})
    return models, cfg, task
