"""One run of a Lightning recipe: check, start the ranks, train, and leave a summary."""

import atexit
import contextlib
import functools
import logging
import os
import warnings
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch.distributed as dist
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from lightning.fabric.utilities.distributed import _set_num_threads_if_needed
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch.plugins.environments import TorchElasticEnvironment

import moe_backends
from moe_backends.xpu import ipex
from moe_integrations import init_distributed, shard_experts
from moe_integrations.collectives.groups import failing_together, from_every_rank
from moe_integrations.lightning import MoEStrategy
from moe_integrations.parallel.launch import local_size
from moe_recipes.files import writing
from moe_recipes.folder import check_folder, claim_folder
from moe_recipes.signals import how_to_resume
from moe_recipes.training import checkpoint
from moe_recipes.training.callbacks import Checkpoints, Progress
from moe_recipes.training.config import TrainingConfig
from moe_recipes.training.launch import choose_device, default_precision, launch
from moe_recipes.training.module import RecipeModule
from moe_recipes.training.optimizer import build_optimizer
from moe_recipes.training.recorder import Recorder
from moe_recipes.training.summary import write_summary


def run(kind: type[RecipeModule], config: TrainingConfig) -> None:
    device = choose_device(config.accelerator.device)
    launch(functools.partial(_train, kind, config, device), device, config.trainer.devices)


def _train(kind: type[RecipeModule], config: TrainingConfig, device: str) -> None:
    """Collective. All that can be refused is refused before the output folder changes."""
    if config.accelerator.ipex:
        ipex.load()
    join_ranks(device)
    quieten_lightning()
    config.output_dir = from_every_rank(config.output_dir, None)[0]  # It may hold the time.
    folder = Path(config.output_dir)
    resume = checkpoint.locate(Path(config.resume)) if config.resume else None
    start = checkpoint.locate(Path(config.init_from)) if config.init_from and not resume else None
    precision = default_precision(device)
    with failing_together(None):
        backend = moe_backends.select(device, config.accelerator.backend)
        if dist.get_rank() == 0:
            check_folder(config, resume)
        _check_batch_size(config)
        saved = checkpoint.check_resume(config, resume) if resume else {}
        if start:
            checkpoint.check_init_from(config, start)
    precision = saved.get("accelerator.precision") or precision
    config.accelerator.precision = config.accelerator.precision or precision

    pl.seed_everything(config.seed, verbose=False)
    module = kind(config)
    checkpoint.check_steps_left(config, saved.get("step", 0))
    shard_experts(module, **config.sharding())
    if start:
        checkpoint.load_weights(start, module)
    build_optimizer(config, module)
    progress = Progress(config.data.batch_size * module.tokens_per_example)
    try:
        trainer = _trainer(config, device, progress, module.validates_first and not resume)
    except (ValueError, ModuleNotFoundError) as error:  # Lightning checks some of the options.
        raise ValueError(str(error)) from error
    with contextlib.ExitStack() as claim, writing(folder):
        with failing_together(None):
            if trainer.is_global_zero:
                claim.enter_context(claim_folder(config, resume))
                print(
                    f"Ranks: {trainer.world_size}. Backend: {backend.name} ({backend.describe()}). "
                    f"Precision: {trainer.precision}."
                )
        _fit(trainer, module, resume)
        write_summary(module, progress, backend.name)
        module.finish(folder)


def _fit(trainer: pl.Trainer, module: RecipeModule, resume: Path | None) -> None:
    """Collective. A run that stops early raises an InterruptedError on every rank."""
    for logger in trainer.loggers:
        logger.log_hyperparams(checkpoint.describe(module.config)["config"])
    try:
        trainer.fit(module, ckpt_path=resume, weights_only=True)
    except InterruptedError:
        dist.barrier()
        raise
    dist.barrier()  # Rank 0 has closed its logs.
    if trainer.global_step < trainer.max_steps:
        advice = how_to_resume(Path(module.config.output_dir))
        raise InterruptedError(f"stopped at step {trainer.global_step}; {advice}")


def _check_batch_size(config: TrainingConfig) -> None:
    size, passes = config.data.batch_size, config.trainer.accumulate_grad_batches
    if passes > 1 and size % (passes * dist.get_world_size()):
        raise ValueError(
            f"data.batch_size is {size}; it must be a multiple of {dist.get_world_size()} ranks × "
            f"{passes} trainer.accumulate_grad_batches"
        )


def _trainer(
    config: TrainingConfig, device: str, progress: Progress, validate_first: bool
) -> pl.Trainer:
    options, devices, folder = config.trainer, local_size() or 1, Path(config.output_dir)
    last = checkpoint.last_checkpoint(folder)
    precision: Any = config.accelerator.precision
    return pl.Trainer(
        accelerator=device,
        devices=devices,
        num_nodes=dist.get_world_size() // devices,
        plugins=[TorchElasticEnvironment(), checkpoint.ReplacingIO()],
        strategy=strategy_for(config),
        precision=precision,
        max_steps=options.max_steps,
        accumulate_grad_batches=options.accumulate_grad_batches,
        gradient_clip_val=options.gradient_clip_val,
        check_val_every_n_epoch=None,
        val_check_interval=options.validate_every * options.accumulate_grad_batches,
        num_sanity_val_steps=-1 if validate_first else 0,
        callbacks=[progress, Recorder(folder, progress), Checkpoints(last, options)],
        logger=_loggers(config),
        log_every_n_steps=options.log_every,
        enable_progress_bar=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )


def strategy_for(config: TrainingConfig) -> MoEStrategy:
    return MoEStrategy(
        **config.sharding(),
        fsdp=config.layout.fsdp,
        rebalance_every=config.layout.rebalance_every,
        reduce_dtype=config.compression.reduce_dtype,
        checkpoint="sharded" if config.trainer.sharded_checkpoint else "full",
    )


def _loggers(config: TrainingConfig) -> list[Any]:
    for name, options in config.logger.items():
        if options is not None and (not isinstance(options, dict) or "_target_" not in options):
            raise ValueError(f"logger.{name} is {options!r}; it needs a logger's _target_")
    try:
        return [instantiate(options) for options in config.logger.values() if options]
    except InstantiationException as error:
        raise ValueError(f"cannot make a logger: {error.__cause__}") from error


def join_ranks(device: str) -> None:
    """Collective. Makes the process group, and describes it to Lightning as torchrun would."""
    if not dist.is_initialized():
        atexit.register(dist.destroy_process_group)
    world = init_distributed(device, timeout_minutes=30)
    devices = local_size() or 1
    place = {"RANK": world.rank, "LOCAL_RANK": world.local_rank, "WORLD_SIZE": world.size}
    place["GROUP_RANK"] = world.rank // devices
    os.environ.update({name: str(value) for name, value in place.items()})
    _set_num_threads_if_needed(devices)  # As Lightning will, but in time for building the model.


def quieten_lightning() -> None:
    """Its advice is about choices that the recipes make on purpose."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")
    if os.environ.get("LOCAL_RANK", "0") != "0":
        warnings.simplefilter("ignore")  # Rank 0 gives the same ones.
