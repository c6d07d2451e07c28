"""The recipes, each as its options joined to its program.

A program is imported only once its options have been checked, since torch is slow to import.
"""

from dataclasses import dataclass

from moe_recipes.finetune.config import FinetuneConfig
from moe_recipes.lm.config import LMConfig
from moe_recipes.translation.config import TranslationConfig
from moe_recipes.vision.config import VisionConfig


@dataclass
class LM(LMConfig):
    def run(self) -> None:
        from moe_recipes.lm.module import LanguageModel
        from moe_recipes.training.run import run

        run(LanguageModel, self)


@dataclass
class Finetune(FinetuneConfig):
    def run(self) -> None:
        from moe_recipes.corpus.tokenizer import require_transformers

        require_transformers()
        from moe_recipes.finetune.module import FineTuning
        from moe_recipes.training.run import run

        run(FineTuning, self)


@dataclass
class Vision(VisionConfig):
    def run(self) -> None:
        from moe_recipes.training.run import run
        from moe_recipes.vision.module import Classifier

        run(Classifier, self)


@dataclass
class Translation(TranslationConfig):
    def run(self) -> None:
        from moe_recipes.setup.command import require_fairseq

        require_fairseq()
        from moe_recipes.translation.run import run

        run(self)


RECIPES = {recipe.name: recipe for recipe in (LM, Finetune, Vision, Translation)}
