"""The recipes, each as its options joined to its program.

A program is imported only once its options have been checked, since torch is slow to import.
"""

from dataclasses import dataclass
from typing import Any

from moe_recipes.finetune.config import FinetuneConfig
from moe_recipes.lm.config import LMConfig
from moe_recipes.translation.config import TranslationConfig
from moe_recipes.vision.config import VisionConfig


class _WithLightning:
    def run(self: Any) -> None:
        kind = self.module()
        from moe_recipes.training.run import run

        run(kind, self)


@dataclass
class LM(_WithLightning, LMConfig):
    def module(self) -> Any:
        from moe_recipes.lm.module import LanguageModel

        return LanguageModel


@dataclass
class Finetune(_WithLightning, FinetuneConfig):
    def module(self) -> Any:
        from moe_recipes.corpus.tokenizer import require_transformers

        require_transformers()
        from moe_recipes.finetune.module import FineTuning

        return FineTuning


@dataclass
class Vision(_WithLightning, VisionConfig):
    def module(self) -> Any:
        from moe_recipes.vision.module import Classifier

        return Classifier


@dataclass
class Translation(TranslationConfig):
    def run(self) -> None:
        from moe_recipes.setup.command import require_fairseq

        require_fairseq()
        from moe_recipes.translation.run import run

        run(self)


RECIPES = {recipe.name: recipe for recipe in (LM, Finetune, Vision, Translation)}
