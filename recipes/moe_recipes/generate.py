"""`moe generate`: samples text from a checkpoint of any recipe that predicts it."""

from pathlib import Path

from moe_recipes.corpus.sampling import Loader, sample
from moe_recipes.finetune import predictor as finetune
from moe_recipes.lm import predictor as lm

_LOADERS: dict[str, Loader] = {"lm": lm.load_predictor, "finetune": finetune.load_predictor}


def generate(
    checkpoint: Path, prompt: str = "", length: int = 300, temperature: float = 0.8, seed: int = 0
) -> str:
    return sample(checkpoint, _LOADERS, prompt, length, temperature, seed)
