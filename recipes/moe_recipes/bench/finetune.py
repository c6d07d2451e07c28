"""The `finetune` recipe with LoRA on chats, beside TRL's `SFTTrainer`, on the CPU."""

import functools
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import torch
import torch.distributed as dist
import transformers
import trl
from huggingface_hub import constants
from rich.console import Console
from rich.table import Table

from moe_integrations.collectives.groups import from_every_rank
from moe_integrations.huggingface import from_pretrained, moe_trainer
from moe_recipes.bench import processor
from moe_recipes.corpus.chats import load_chats
from moe_recipes.corpus.tokenizer import PretrainedTokenizer
from moe_recipes.corpus.windows import IGNORED
from moe_recipes.finetune.config import FinetuneConfig
from moe_recipes.finetune.lora import with_adapters
from moe_recipes.finetune.model import dtypes_of, read_config
from moe_recipes.finetune.module import FineTuning
from moe_recipes.report.runs import read_runs
from moe_recipes.train import compose_recipe
from moe_recipes.training.batches import EpochSampler
from moe_recipes.training.launch import launch
from moe_recipes.training.run import join_ranks, run
from moe_recipes.training.summary import peak_memory_bytes

_OPTIONS = ["model.lora.rank=8", "data.batch_size=4", "data.val_tokens=1", "logger=none"]
_OPTIONS += ["recipe=finetune", "model.name=later", "accelerator=cpu", "trainer.devices=2"]

Figures = tuple[float, float, int]  # The first step's loss, tokens a second, a rank's peak bytes.


def compare(name: str, chats: str, steps: int) -> None:
    """Each one gets processes of its own, and the same adapters, dtype and batches."""
    contenders: dict[tuple[str, int], Callable[[FinetuneConfig], Figures]] = {
        ("moe-train", 2): _recipe,
        ("moe_trainer(SFTTrainer)", 2): functools.partial(_trl, True, 2),
        ("stock SFTTrainer", 2): functools.partial(_trl, False, 2),
        ("stock SFTTrainer", 1): functools.partial(_trl, False, 1),
    }
    columns = "trainer", "ranks", "first loss", "tokens/s", "peak GiB a rank"
    table = Table(*columns, caption=f"{steps} steps on {processor.describe()}.", box=None)
    for (trainer, ranks), measure in contenders.items():
        config = compose_recipe([*_OPTIONS, f"trainer.max_steps={steps}"])
        config.model.name, config.data.path = name, chats  # As overrides, they would need quoting.
        if read_config(config.model, config.data.context)[1] is not None:
            raise ValueError(f"--lora is given {name!r}, which is dense; give a sparse model")
        with tempfile.TemporaryDirectory() as config.output_dir:
            loss, speed, peak = measure(config)
        table.add_row(trainer, str(ranks), f"{loss:.3f}", f"{speed:.0f}", f"{peak / 2**30:.1f}")
    Console(width=120).print(table)


def _recipe(config: FinetuneConfig) -> Figures:
    run(FineTuning, config)
    (done,) = read_runs([Path(config.output_dir)])
    loss = done.record.windows[0].loss
    return loss, done.summary["tokens_per_second"], done.summary["peak_memory_bytes"]


def _trl(ours: bool, ranks: int, config: FinetuneConfig) -> Figures:
    result = Path(config.output_dir, "figures.json")
    launch(functools.partial(_trl_rank, ours, config, result), "cpu", ranks)
    return tuple(json.loads(result.read_bytes()))


def _trl_rank(ours: bool, config: Any, result: Path) -> None:
    join_ranks("cpu")
    constants.HF_HUB_DISABLE_TELEMETRY = True  # Or TRL reports each trainer.
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    tokenizer = PretrainedTokenizer(config.model.name)
    chats, size = load_chats(config.data, tokenizer)[0], config.data.batch_size
    sampler, steps = EpochSampler(len(chats), size, config.seed, int), config.trainer.max_steps
    examples = (chats.examples[index] for step in range(steps) for index in sampler.of_step(step))
    rows = [
        {"input_ids": tokens, "labels": torch.tensor(tokens).where(torch.tensor(learned), IGNORED)}
        for tokens, learned in examples
    ]
    dtype, _ = dtypes_of(config.model, read_config(config.model, config.data.context)[0])
    load: Any = from_pretrained if ours else transformers.AutoModelForCausalLM.from_pretrained
    arguments = trl.SFTConfig(
        config.output_dir,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        router_aux_loss_coef=0.0,  # The recipe's loss is logged without it.
        per_device_train_batch_size=size // dist.get_world_size(),
        train_sampling_strategy="sequential",
        max_steps=steps,
        learning_rate=config.optimizer.lr,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = (moe_trainer(trl.SFTTrainer) if ours else trl.SFTTrainer)(
        with_adapters(load(config.model.name, dtype=dtype), config.model.lora, False),
        arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer.own,
        callbacks=[watch := _Stopwatch()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    peak = max(from_every_rank(peak_memory_bytes(torch.device("cpu")), None))
    if dist.get_rank() == 0:
        speed = steps * size * chats.mean_length() / watch.seconds  # As the recipe counts.
        result.write_text(json.dumps([trainer.state.log_history[0]["loss"], speed, peak]))


class _Stopwatch(transformers.TrainerCallback):
    seconds = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.seconds -= time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds += time.perf_counter()
