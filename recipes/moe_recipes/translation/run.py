"""One run: cut the text, then preprocess, train and generate, and score the test set."""

import dataclasses
import json
import math
import re
import shutil
from pathlib import Path

import sacrebleu
import torch

import moe_backends
from moe_integrations.checkpoint.archives import check_archive
from moe_integrations.checkpoint.location import Location
from moe_recipes.files import replacing, write_text, writing
from moe_recipes.folder import check_folder, claim_folder, outputs_in
from moe_recipes.translation.commands import LAST, logged_figures, logged_routing, run_fairseq
from moe_recipes.translation.config import TranslationConfig
from moe_recipes.translation.corpus import Pairs, read_corpus
from moe_recipes.translation.pieces import MOST_PIECES, learn_pieces, write_pieces
from moe_recipes.translation.record import record_of

_PIECES, _DICTIONARY = "sentencepiece.model", "dictionary.txt"
# These would change the files and the figures that the recipe reads.
_OWN_FLAGS = (
    "--checkpoint-suffix",
    "--disable-validation",
    "--log-format",
    "--moe-per-rank-checkpoints",
    "--no-last-checkpoints",
    "--no-save",
    "--save-dir",
    "--valid-subset",
)


def run(config: TranslationConfig) -> None:
    source, target, splits = read_corpus(config.data)
    gpus = torch.cuda.device_count()
    ranks = config.trainer.devices or gpus or 2
    backend = moe_backends.select(
        torch.device("cuda" if gpus else "cpu"), config.accelerator.backend
    )
    if config.resume and Path(config.resume).is_dir():
        config.resume = str(Path(config.resume, LAST))
    _check(config, ranks, gpus)
    resume = Path(config.resume) if config.resume else None
    check_folder(config, resume)
    print(f"From {source} to {target}: {len(splits['train']):,} pairs. Ranks: {ranks}.", flush=True)
    vocabulary = _vocabulary(config, splits["train"])
    with claim_folder(config, resume), writing(Path(config.output_dir)):
        _prepare(config, splits, vocabulary)
        _train_and_score(config, splits, ranks, backend.name)


def _train_and_score(
    config: TranslationConfig, splits: dict[str, Pairs], ranks: int, backend: str
) -> None:
    folder = Path(config.output_dir)
    run_fairseq(folder, "train", "data-bin", *_training_flags(config, ranks))
    if not (logged := logged_figures(folder)):
        raise ValueError("the checkpoint has reached trainer.max_epochs; give a larger one")
    (last := folder / "checkpoints" / "last.ckpt").unlink(missing_ok=True)
    last.hardlink_to(folder / LAST)

    record_of(logged, logged_routing(folder)).write(folder)
    figures = {key: value for line in logged for key, value in line.items()}  # The last of each.
    translations = _translate(folder)
    bleu = sacrebleu.corpus_bleu(translations, [[reference for _, reference in splits["test"]]])
    summary = {
        "format_version": 1,
        "recipe": config.name,
        "bleu": bleu.score,
        "val_loss": figures["valid_nll_loss"] * math.log(2),
        "steps": int(figures["train_num_updates"]),
        "world_size": ranks,
        "backend": backend,
        "tokens_per_second": figures["train_wps"],
        "config": dataclasses.asdict(config),
    }
    write_text(folder / "summary.json", json.dumps(summary, indent=2) + "\n")
    print(f"\nTest {bleu}\nThe run is in {folder}.")


def _check(config: TranslationConfig, ranks: int, gpus: int) -> None:
    model, least = config.model, ranks * (MOST_PIECES + 1)
    if 0 < gpus < ranks:
        raise ValueError(f"trainer.devices is {ranks}; this machine has {gpus} GPUs")
    if config.data.batch_tokens < least:
        raise ValueError(f"data.batch_tokens is {config.data.batch_tokens}; give at least {least}")
    if model.dim % model.heads:
        raise ValueError(f"model.heads is {model.heads}; it must divide model.dim, {model.dim}")
    if given := [flag for flag in config.trainer.flags if flag.split("=")[0] in _OWN_FLAGS]:
        raise ValueError(f"trainer.flags has {given[0]}, but the recipe needs its own setting")
    if config.resume and not Path(config.resume).is_file():
        raise ValueError(f"resume is {config.resume!r}, but there is no such file")


def _vocabulary(config: TranslationConfig, pairs: Pairs) -> dict[str, bytes]:
    """Its files. A checkpoint goes on with the pieces, and their numbers, of its own run."""
    if not config.resume:
        return {_PIECES: learn_pieces(pairs, config.data.vocabulary)}
    check_archive(Location.of(config.resume))
    earlier = Path(config.resume).resolve().parents[1]
    return {name: (earlier / name).read_bytes() for name in (_PIECES, _DICTIONARY)}


def _prepare(
    config: TranslationConfig, splits: dict[str, Pairs], vocabulary: dict[str, bytes]
) -> None:
    """Writes data-bin."""
    for file in outputs_in(folder := Path(config.output_dir)):
        if file.parent == folder / "data-bin":
            file.unlink()
    for name, content in vocabulary.items():
        with replacing(folder / name) as draft:
            draft.write_bytes(content)
    write_pieces(splits, vocabulary[_PIECES], folder / "pieces")
    flags = [f"--{split}pref=pieces/{split}" for split in splits]
    flags += [f"--srcdict={_DICTIONARY}"] if config.resume else []
    run_fairseq(folder, "preprocess", *flags, "-s", "src", "-t", "tgt", "--joined-dictionary")
    shutil.copyfile(folder / "data-bin" / "dict.src.txt", folder / _DICTIONARY)


def _training_flags(config: TranslationConfig, ranks: int) -> list[str]:
    model, trainer = config.model, config.trainer
    flags = {
        "arch": "transformer_moe",
        "moe-freq": model.moe_every if model.num_experts else 0,
        "moe-expert-count": model.num_experts or model.top_k,
        "moe-top-k": model.top_k,
        "moe-expert-ffn-dim": model.ffn_dim // model.top_k,
        "moe-backend": config.accelerator.backend,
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
    path = best if (folder / best).exists() else LAST
    flags = [
        "--post-process=sentencepiece",
        "--max-len-a=1.5",
        "--max-len-b=10",
        "--max-tokens=2000",
    ]
    run_fairseq(folder, "generate", "data-bin", f"--path={path}", "--results-path=.", *flags)
    results = (folder / "generate-test.txt").read_text("utf-8")
    by_line = sorted(
        (int(n), text) for n, text in re.findall(r"^D-(\d+)\t.*?\t(.*)", results, re.M)
    )
    translations = [text for _, text in by_line]
    write_text(folder / "translations.txt", "\n".join(translations) + "\n")
    return translations
