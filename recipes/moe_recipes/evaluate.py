"""`moe eval`: the validation loss of a run, in one process."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

import lightning.pytorch as pl

from moe_recipes.config import override
from moe_recipes.corpus.conversations import holds_conversations
from moe_recipes.train import compose_recipe
from moe_recipes.training import checkpoint
from moe_recipes.training.launch import choose_device
from moe_recipes.training.run import quieten_lightning

_TOKENS_AT_ONCE = 4096


def evaluate(source: Path, text: Path | None, as_json: bool) -> None:
    with contextlib.redirect_stdout(sys.stderr):  # Only the result goes to standard output.
        figures = _validate(checkpoint.locate(source), text)
    lines = (f"{name} {value:.4f}" for name, value in figures.items())
    print(json.dumps(figures) if as_json else ", ".join(lines))


def _validate(path: Path, text: Path | None) -> dict[str, float]:
    saved = checkpoint.read(path)[checkpoint.KEY]
    if text is not None and "context" not in saved["config"]["data"]:
        raise ValueError(f"--text is given, but the {saved['recipe']} recipe reads no text")
    config: Any = compose_recipe([override("resume", path)])
    if text is not None:
        config.data.path = config.data.val_path = str(text)
        if not holds_conversations(config.data):
            config.data.path = None  # As training data, a short text would be refused.
    if context := getattr(config.data, "context", None):  # A step's batch may be for many ranks.
        config.data.batch_size = min(config.data.batch_size, max(_TOKENS_AT_ONCE // context, 1))
    quieten_lightning()
    pl.seed_everything(config.seed, verbose=False)  # Upcycling draws routers, which LoRA leaves.
    module = config.module()(config)
    checkpoint.load_weights(path, module)
    trainer = pl.Trainer(
        accelerator=choose_device("auto"),
        devices=1,
        precision=saved["config"]["accelerator"]["precision"],
        logger=False,
        enable_progress_bar=False,
    )
    (logged,) = trainer.validate(module, verbose=False)
    return {name: value for name, value in logged.items() if name.startswith("val_")}
