"""One run: train, validate, and leave a checkpoint, a summary and a sample."""

import dataclasses
import json
import logging
import os
import time
import warnings
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.warnings import PossibleUserWarning
from tqdm import tqdm

import moe_backends
from moe_backends.xpu import ipex
from moe_integrations.lightning import MoEStrategy
from moe_recipes.lm import checkpoint
from moe_recipes.lm.config import LMConfig
from moe_recipes.lm.generate import generate
from moe_recipes.lm.module import LanguageModel
from moe_recipes.lm.optimizer import build_optimizer


def run(config: LMConfig) -> None:
    quieten_lightning()
    if config.trainer.ipex:
        ipex.load()  # Before any rank starts.
    folder = Path(config.output_dir)
    last = checkpoint.last_checkpoint(folder)
    first_step = _check_resume(config) if config.resume else 0
    if (
        last.exists()
        and not config.overwrite
        and not (config.resume and last.parent.samefile(Path(config.resume).parent))
    ):
        raise ValueError(
            f"output_dir {str(folder)!r} holds a run; choose another, or add overwrite=true"
        )
    pl.seed_everything(config.seed, verbose=False)
    model, progress = LanguageModel(config), _Progress(last, config.trainer.checkpoint_every)
    build_optimizer(config, model)  # Bad options are refused before the other ranks start.
    trainer = _trainer(config, progress)
    backend = moe_backends.select(trainer.strategy.root_device, config.model.backend)
    if trainer.is_global_zero:
        last.parent.mkdir(parents=True, exist_ok=True)
        print(f"Ranks: {trainer.world_size}. Backend: {backend.name} ({backend.describe()}).")

    trainer.fit(model, ckpt_path=config.resume, weights_only=True)
    trainer.save_checkpoint(last)
    val_loss = trainer.validate(model, verbose=False)[0]["val_loss"]
    if not trainer.is_global_zero:
        return

    tokens_a_step = config.data.batch_size * config.data.context
    summary = {
        "format_version": 1,
        "val_loss": val_loss,
        "steps": trainer.global_step,
        "world_size": trainer.world_size,
        "backend": backend.name,
        "tokens_per_second": (trainer.global_step - first_step) * tokens_a_step / progress.seconds,
        "config": dataclasses.asdict(config),
    }
    (folder / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
    print(f"\nval_loss {val_loss:.4f} nats a byte. The run is in {folder}. A sample:\n")
    print(generate(last, seed=config.seed))


def _trainer(config: LMConfig, progress: pl.Callback) -> pl.Trainer:
    kind = "xpu" if torch.xpu.is_available() else "cuda"
    gpus = torch.get_device_module(kind).device_count()
    devices = config.trainer.devices or gpus or 2
    if 0 < gpus < devices:
        raise ValueError(f"trainer.devices is {devices}; this machine has {gpus} GPUs")
    precision: Any = config.trainer.precision
    return pl.Trainer(
        accelerator=kind if gpus else "cpu",
        devices=devices,
        strategy=strategy_for(config),
        precision=precision,
        max_steps=config.trainer.max_steps,
        gradient_clip_val=config.trainer.gradient_clip_val,
        check_val_every_n_epoch=2**31,  # Once, at the end.
        num_sanity_val_steps=0,
        callbacks=[progress],
        enable_progress_bar=False,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )


def strategy_for(config: LMConfig) -> MoEStrategy:
    options = config.trainer
    return MoEStrategy(
        options.expert_parallel or "auto",
        reduce_dtype=options.reduce_dtype,
        exchange_dtype=options.exchange_dtype,
    )


class _Progress(pl.Callback):
    """Shows the steps, times them, and saves a checkpoint now and then."""

    def __init__(self, path: Path, every: int) -> None:
        self.path, self.every, self.started, self.seconds = path, every, 0.0, 0.0

    def on_train_start(self, trainer: pl.Trainer, _: pl.LightningModule) -> None:
        self.started, hidden = time.perf_counter(), not trainer.is_global_zero
        self.bar = tqdm(
            total=trainer.max_steps,
            initial=trainer.global_step,
            unit="step",
            mininterval=0.5,
            disable=hidden,
        )

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        self.seconds = time.perf_counter() - self.started
        self.bar.set_postfix(loss=f"{trainer.callback_metrics['loss']:.3f}", refresh=False)
        self.bar.update()

    def on_train_epoch_end(self, trainer: pl.Trainer, _: pl.LightningModule) -> None:
        if trainer.global_step % self.every == 0:
            trainer.save_checkpoint(self.path)

    def on_train_end(self, *_: Any) -> None:
        self.bar.close()


def _check_resume(config: LMConfig) -> int:
    """The step that the checkpoint has reached."""
    saved = checkpoint.read(Path(config.resume or ""))
    for name, value in saved[checkpoint.KEY]["model"].items():
        if (given := getattr(config.model, name)) != value:
            raise ValueError(f"model.{name} is {given}, but the checkpoint to resume has {value}")
    used = saved["optimizer_states"][0]["param_groups"][0].get("format", "AdamW").split()[0]
    if (name := config.optimizer.name) != used:
        raise ValueError(f"optimizer.name is {name}, but the checkpoint to resume has {used}")
    if (step := saved["global_step"]) >= config.trainer.max_steps:
        raise ValueError(f"the checkpoint is at step {step}; trainer.max_steps must be above that")
    return step


def quieten_lightning() -> None:
    """Its advice is about choices that this recipe makes on purpose."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")
    if os.environ.get("LOCAL_RANK", "0") != "0":
        warnings.simplefilter("ignore")  # Rank 0 gives the same ones.
