"""Combinations that could not be exact, or would hang. Each raises before the first batch."""

import inspect
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging, WeightAveraging


def refuse_what_cannot_work(trainer: Any, fsdp: bool, sharded_checkpoints: bool) -> None:
    module, several = trainer.lightning_module, trainer.world_size > 1
    steps = (module.training_step, module.validation_step, module.test_step, module.predict_step)
    averaging = any(isinstance(callback, WeightAveraging) for callback in trainer.callbacks)
    saves_alone = any(
        isinstance(callback, ModelCheckpoint) and callback.save_on_exception
        for callback in trainer.callbacks
    )
    on_meta = any(parameter.is_meta for parameter in module.parameters())

    if any("dataloader_iter" in inspect.signature(step).parameters for step in steps):
        _refuse("a step that takes dataloader_iter", "it cannot even out those batches", "batch")
    if several and trainer._val_check_time_interval is not None:
        _refuse("a val_check_interval in time", "ranks disagree on it", "a number of batches")
    if several and saves_alone:
        _refuse(
            "save_on_exception=True", "one rank cannot gather the experts", "every_n_train_steps"
        )
    if any(isinstance(callback, StochasticWeightAveraging) for callback in trainer.callbacks):
        _refuse("StochasticWeightAveraging", "it would save one rank's experts", "WeightAveraging")
    if averaging and (fsdp or sharded_checkpoints or on_meta):
        _refuse(
            "WeightAveraging with fsdp=True, checkpoint='sharded' or weights on the meta device",
            "it copies and saves the whole model",
            "the defaults",
        )
    if fsdp and not module.automatic_optimization:
        _refuse(
            "fsdp=True with manual optimisation", "it steps inside a forward pass", "fsdp=False"
        )
    if fsdp and getattr(trainer.precision_plugin, "scaler", None) is not None:
        _refuse("fsdp=True with fp16 loss scaling", "ranks would skip different steps", "bf16")


def _refuse(what: str, reason: str, instead: str) -> None:
    raise ValueError(f"MoEStrategy cannot run {what}, because {reason}; use {instead}")
