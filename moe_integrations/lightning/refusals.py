"""Combinations that could not be exact, or would hang. Each raises before the first batch."""

import inspect
from typing import Any

from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    LearningRateFinder,
    ModelCheckpoint,
    OnExceptionCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.optim import LBFGS, Adafactor

from moe_integrations._toolkit.layers import ShardableLayer, layers_in
from moe_integrations._toolkit.storage import as_plain_bytes
from moe_integrations._toolkit.training import held_experts, parameters_of, refuse_mixing_optimizer


def refuse_what_cannot_work(trainer: Any, fsdp: bool, sharded_checkpoints: bool) -> None:
    def has(kind: Any) -> list[Any]:
        return [callback for callback in trainer.callbacks if isinstance(callback, kind)]

    module, several = trainer.lightning_module, trainer.world_size > 1
    steps = (module.training_step, module.validation_step, module.test_step, module.predict_step)
    saves_alone = any(callback.save_on_exception for callback in has(ModelCheckpoint))
    on_meta = any(parameter.is_meta for parameter in module.parameters())
    traced = module.example_input_array is not None and any(map(_traces, trainer.loggers))

    if any("dataloader_iter" in inspect.signature(step).parameters for step in steps):
        _refuse("a step that takes dataloader_iter", "it cannot even out those batches", "batch")
    if several and trainer._val_check_time_interval is not None:
        _refuse("a val_check_interval in time", "ranks disagree on it", "a number of batches")
    if several and (saves_alone or has(OnExceptionCheckpoint)):
        what = "save_on_exception=True or OnExceptionCheckpoint"
        _refuse(what, "one rank cannot gather the experts", "every_n_train_steps")
    if has(StochasticWeightAveraging):
        _refuse("StochasticWeightAveraging", "it would save one rank's experts", "WeightAveraging")
    if several and has(LearningRateFinder | BatchSizeFinder):
        _refuse("the Tuner's finders", "ranks would stop at different steps", "them on one device")
    if has(WeightAveraging) and (fsdp or sharded_checkpoints or on_meta):
        what = "WeightAveraging with fsdp=True, checkpoint='sharded' or weights on the meta device"
        _refuse(what, "it copies and saves the whole model", "the defaults")
    if fsdp and not module.automatic_optimization:
        what = "fsdp=True with manual optimisation"
        _refuse(what, "it steps inside a forward pass", "fsdp=False")
    if fsdp and getattr(trainer.precision_plugin, "scaler", None) is not None:
        _refuse("fsdp=True with fp16 loss scaling", "ranks would skip different steps", "bf16")
    if several and traced and (fsdp or layers_in(module, ShardableLayer)):
        what = "a logger with log_graph=True"
        _refuse(what, "rank 0 would call the model alone", "it on one device")
    if sharded_checkpoints and trainer.state.fn == "fit" and trainer.checkpoint_callbacks:
        _require_plain_hyperparameters(trainer)


def _traces(logger: Any) -> bool:
    return isinstance(logger, TensorBoardLogger) and bool(logger._log_graph)


def _require_plain_hyperparameters(trainer: Any) -> None:
    if is_overridden("on_save_checkpoint", trainer.lightning_module):
        return  # It may take them out.
    for owner in (trainer.lightning_module, trainer.datamodule):
        hparams = getattr(owner, "hparams", {})
        for name, value in hparams.items() if isinstance(hparams, dict) else [("hparams", hparams)]:
            as_plain_bytes(f"With checkpoint='sharded', the hyperparameter {name!r}", value)


def refuse_optimizers(trainer: Any) -> None:
    held = held_experts(trainer.lightning_module)
    for optimizer in trainer.optimizers if trainer.world_size > 1 else ():
        refuse_mixing_optimizer(optimizer, trainer.lightning_module)
        sharded = (held[id(p)] for p in parameters_of(optimizer) if id(p) in held)
        split = any(how.placement.exchange_size > 1 for how in sharded)
        if isinstance(optimizer, LBFGS) or (split and isinstance(optimizer, Adafactor)):
            name = type(optimizer).__name__
            _refuse(name, "it is not element-wise", "one that is, such as AdamW")


def _refuse(what: str, reason: str, instead: str) -> None:
    raise ValueError(f"MoEStrategy cannot run {what}, because {reason}; use {instead}")
