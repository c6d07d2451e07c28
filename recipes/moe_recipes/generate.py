"""`moe generate`: samples text from a model's folder, or a checkpoint that predicts text."""

import functools
from pathlib import Path

from moe_recipes.corpus.sampling import Loader, Sampling, from_checkpoint
from moe_recipes.finetune import predictor as finetune
from moe_recipes.lm import predictor as lm


def generate(
    checkpoint: Path,
    prompt: str = "",
    length: int = 300,
    temperature: float = 0.8,
    seed: int = 0,
    top_p: float = 1.0,
    chat: str | None = None,
    quantize: str | None = None,
) -> str:
    sampling = Sampling(prompt if chat is None else chat, length, temperature, seed, top_p)
    if finetune.is_model_folder(checkpoint):
        model = finetune.load_folder(checkpoint, quantize)
    else:
        loaders: dict[str, Loader] = {
            name: functools.partial(recipe.load_predictor, quantize=quantize)
            for name, recipe in {"lm": lm, "finetune": finetune}.items()
        }
        model = from_checkpoint(checkpoint, loaders)
    return (sampling.text if chat is None else sampling.answer)(model, checkpoint)
