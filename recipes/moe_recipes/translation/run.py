"""One run: cut the text, then preprocess, train and generate, and score the test set."""

import dataclasses
import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import sacrebleu
import torch

import moe_backends
from moe_recipes.translation.config import TranslationConfig
from moe_recipes.translation.corpus import read_corpus
from moe_recipes.translation.pieces import MOST_PIECES, write_pieces


def run(config: TranslationConfig) -> None:
    source, target, splits = read_corpus(config.data)
    gpus = torch.cuda.device_count()
    ranks = config.trainer.devices or gpus or 2
    backend = moe_backends.select(torch.device("cuda" if gpus else "cpu"), config.model.backend)
    _check(config, ranks, gpus)
    folder = _make_folder(config)
    print(f"From {source} to {target}: {len(splits['train']):,} pairs. Ranks: {ranks}.", flush=True)

    write_pieces(splits, config.data.vocabulary, folder)
    texts = [f"--{split}pref=pieces/{split}" for split in splits]
    _fairseq(folder, "preprocess", *texts, "-s", "src", "-t", "tgt", "--joined-dictionary")
    epochs = _fairseq(folder, "train", "data-bin", *_training_flags(config, ranks))
    if not epochs:
        raise ValueError("the checkpoint has reached trainer.max_epochs; give a larger one")
    (last := folder / "checkpoints" / "last.ckpt").unlink(missing_ok=True)
    last.hardlink_to(last.with_name("checkpoint_last.pt"))

    translations = _translate(folder)
    bleu = sacrebleu.corpus_bleu(translations, [[reference for _, reference in splits["test"]]])
    figures = {key: float(value) for entry in epochs for key, value in entry.items()}
    summary = {
        "format_version": 1,
        "bleu": bleu.score,
        "val_loss": figures["valid_nll_loss"] * math.log(2),
        "steps": int(figures["train_num_updates"]),
        "world_size": ranks,
        "backend": backend.name,
        "tokens_per_second": figures["train_wps"],
        "config": dataclasses.asdict(config),
    }
    (folder / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
    print(f"\nTest {bleu}\nThe run is in {folder}.")


def _check(config: TranslationConfig, ranks: int, gpus: int) -> None:
    model, least = config.model, ranks * (MOST_PIECES + 1)
    if 0 < gpus < ranks:
        raise ValueError(f"trainer.devices is {ranks}; this machine has {gpus} GPUs")
    if config.data.batch_tokens < least:
        raise ValueError(f"data.batch_tokens is {config.data.batch_tokens}; give at least {least}")
    if model.dim % model.heads:
        raise ValueError(f"model.heads is {model.heads}; it must divide model.dim, {model.dim}")
    if config.resume and not Path(config.resume).is_file():
        raise ValueError(f"resume is {config.resume!r}, but there is no such file")


def _make_folder(config: TranslationConfig) -> Path:
    """fairseq resumes from whatever is in its folder, so an old run is cleared."""
    folder = Path(config.output_dir)
    checkpoints = folder / "checkpoints"
    if not config.resume or Path(config.resume).parent.resolve() != checkpoints.resolve():
        if any(checkpoints.glob("*")) and not config.overwrite:
            raise ValueError(
                f"output_dir {str(folder)!r} holds a run; choose another, or add overwrite=true"
            )
        shutil.rmtree(checkpoints, ignore_errors=True)
    shutil.rmtree(folder / "data-bin", ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _training_flags(config: TranslationConfig, ranks: int) -> list[str]:
    model, trainer = config.model, config.trainer
    flags = {
        "arch": "transformer_moe",
        "moe-freq": model.moe_every if model.num_experts else 0,
        "moe-expert-count": model.num_experts or model.top_k,
        "moe-top-k": model.top_k,
        "moe-expert-ffn-dim": model.ffn_dim // model.top_k,
        "moe-backend": model.backend,
        "dropout": model.dropout,
        "criterion": "label_smoothed_cross_entropy",
        "label-smoothing": 0.1,
        "optimizer": "adam",
        "adam-betas": "(0.9, 0.98)",
        "clip-norm": 1.0,
        "lr": config.optimizer.lr,
        "lr-scheduler": "inverse_sqrt",
        "warmup-updates": config.optimizer.warmup_steps,
        "max-tokens": config.data.batch_tokens // ranks,
        "max-epoch": trainer.max_epochs,
        "max-update": trainer.max_steps or 0,
        "distributed-world-size": ranks,
        "num-workers": 0,
        "seed": config.seed,
        "log-format": "json",
        "restore-file": Path(config.resume).resolve() if config.resume else "checkpoint_last.pt",
    }
    switches = ["--share-all-embeddings", "--no-epoch-checkpoints"]
    for side in ("encoder", "decoder"):
        switches.append(f"--{side}-normalize-before")
        flags |= {
            f"{side}-embed-dim": model.dim,
            f"{side}-ffn-embed-dim": model.ffn_dim,
            f"{side}-layers": model.layers,
            f"{side}-attention-heads": model.heads,
        }
    return [*(f"--{name}={value}" for name, value in flags.items()), *switches, *trainer.flags]


def _translate(folder: Path) -> list[str]:
    """The test set, by the checkpoint with the best validation loss."""
    best = "checkpoints/checkpoint_best.pt"
    path = best if (folder / best).exists() else "checkpoints/checkpoint_last.pt"
    flags = [
        "--post-process=sentencepiece",
        "--max-len-a=1.5",
        "--max-len-b=10",
        "--max-tokens=2000",
    ]
    _fairseq(folder, "generate", "data-bin", f"--path={path}", "--results-path=.", *flags)
    results = (folder / "generate-test.txt").read_text("utf-8")
    by_line = sorted(
        (int(n), text) for n, text in re.findall(r"^D-(\d+)\t.*?\t(.*)", results, re.M)
    )
    translations = [text for _, text in by_line]
    (folder / "translations.txt").write_text("\n".join(translations) + "\n", "utf-8")
    return translations


def _fairseq(folder: Path, command: str, *arguments: str) -> list[dict[str, Any]]:
    """Runs fairseq-COMMAND into COMMAND.log. Shows its progress, and returns each epoch's figures.

    It runs inside `folder`, since fairseq reads a colon in a path as a separator.
    """
    log, line, epochs = folder / f"{command}.log", "", []
    process = subprocess.Popen(
        [sys.executable, "-u", "-m", f"fairseq_cli.{command}", *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONUTF8": "1", "LOGLEVEL": "INFO"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    with process, log.open("a", encoding="utf-8", buffering=1) as file:
        for line in process.stdout or ():
            file.write(line)
            if found := re.search(r"\| (train_inner|train|valid) \| (\{.*\})", line):
                _show(found[1], figures := json.loads(found[2]))
                epochs += [figures] * (found[1] != "train_inner")
    if process.returncode:
        raise ValueError(f"fairseq-{command} failed: {line} (see {log})")
    return epochs


def _show(kind: str, figures: dict[str, Any]) -> None:
    if kind == "train_inner":
        print(f"step {figures['num_updates']}: perplexity {figures['ppl']}", flush=True)
    elif kind == "valid":
        print(f"epoch {figures['epoch']}: validation perplexity {figures['valid_ppl']}", flush=True)
