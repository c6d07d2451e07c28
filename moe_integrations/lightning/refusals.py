"""Combinations that could not be exact, or would hang. Each raises before the first batch."""

import inspect
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging, WeightAveraging


def refuse_what_cannot_work(trainer: Any, fsdp: bool, sharded_checkpoints: bool) -> None:
    module, several = trainer.lightning_module, trainer.world_size > 1
    steps = (module.training_step, module.validation_step, module.test_step, module.predict_step)
    averaging = any(isinstance(callback, WeightAveraging) for callback in trainer.callbacks)
    rules = {
        "a step that takes dataloader_iter, whose batches it cannot even out; take batch instead": any(
            "dataloader_iter" in inspect.signature(step).parameters for step in steps
        ),
        "a val_check_interval in time, on which ranks disagree; give it in batches": (
            several and trainer._val_check_time_interval is not None
        ),
        "ModelCheckpoint(save_on_exception=True), since one rank cannot gather the experts alone; "
        "use every_n_train_steps": several
        and any(isinstance(c, ModelCheckpoint) and c.save_on_exception for c in trainer.callbacks),
        "StochasticWeightAveraging, which would save one rank's experts; use WeightAveraging": any(
            isinstance(callback, StochasticWeightAveraging) for callback in trainer.callbacks
        ),
        "WeightAveraging with fsdp=True, checkpoint='sharded' or weights on the meta device, since it "
        "copies the whole model; leave those out": averaging
        and (fsdp or sharded_checkpoints or any(p.is_meta for p in module.parameters())),
        "fsdp=True with manual optimisation, which steps inside FSDP2's forward pass; use fsdp=False": (
            fsdp and not module.automatic_optimization
        ),
        "fsdp=True with fp16 loss scaling; use bf16": (
            fsdp and getattr(trainer.precision_plugin, "scaler", None) is not None
        ),
    }
    for what, applies in rules.items():
        if applies:
            raise ValueError(f"MoEStrategy cannot run {what}")
