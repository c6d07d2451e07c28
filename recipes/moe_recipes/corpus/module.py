"""What the recipes that predict the next token share."""

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from moe_recipes.corpus.config import TextConfig
from moe_recipes.corpus.tokenizer import Tokenizer
from moe_recipes.corpus.windows import IGNORED, Windows, load_windows
from moe_recipes.training.config import TrainingConfig
from moe_recipes.training.module import RecipeModule


class NextTokenModule(RecipeModule):
    """A subclass's `forward` maps int64 [batch, length] to logits [batch, length, vocabulary]."""

    def __init__(self, config: TrainingConfig, data: TextConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config)
        self.tokenizer, self.tokens_per_example = tokenizer, data.context
        self.load_examples(data)

    def load_examples(self, data: TextConfig) -> None:
        self.train_set, self.val_set = load_windows(data, self.tokenizer)

    def examples_an_epoch(self) -> float:
        own = self.train_set
        return len(own.tokens) / own.context if isinstance(own, Windows) else len(own)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        inputs, targets = batch
        self.log("loss", loss := cross_entropy(self(inputs), targets))
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        inputs, targets = batch
        counted = int((targets != IGNORED).sum())
        self.log("val_loss", cross_entropy(self(inputs), targets), batch_size=counted)

    def token_ids(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        inputs, targets = batch
        return inputs.where(targets != IGNORED, -1)

    def token_text(self, token: int) -> str:
        return self.tokenizer.label(token)

    def describe(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer.files}


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Nats for each target that is not ignored."""
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORED)
