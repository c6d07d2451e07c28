"""The recipe: a tokenizer, a decoder, and a sample at the end."""

from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from moe_recipes.corpus.module import NextTokenModule
from moe_recipes.corpus.sampling import sample
from moe_recipes.corpus.tokenizer import PretrainedTokenizer, Tokenizer
from moe_recipes.lm.config import LMConfig
from moe_recipes.lm.model import Decoder, allocate
from moe_recipes.lm.predictor import load_predictor
from moe_recipes.training.summary import count_parameters

_SAMPLED_UP_TO = 10**8  # Parameters. A sample takes the whole model on one rank's CPU.


class LanguageModel(NextTokenModule):
    def __init__(self, config: LMConfig) -> None:
        name, backend = config.data.tokenizer, config.accelerator.backend
        tokenizer = PretrainedTokenizer(name) if name else Tokenizer()
        with torch.device("meta"):  # First, so that a bad size is refused before a long wait.
            decoder = Decoder(config.model, config.router, tokenizer.size, backend)
        super().__init__(config, config.data, tokenizer)
        allocate(decoder, config.sharding() if dist.is_initialized() else None)
        self.decoder, decoder.recomputes = decoder, config.trainer.activation_checkpointing
        for block in decoder.blocks if config.trainer.compile else ():
            block.compile()  # In place, so the weights keep their names.

    def forward(self, tokens: Tensor) -> Tensor:
        return self.decoder(tokens)

    def finish(self, folder: Path) -> None:
        if self.trainer.is_global_zero and count_parameters(self) <= _SAMPLED_UP_TO:
            text = sample(folder, {self.config.name: load_predictor}, seed=self.config.seed)
            print(f"A sample:\n\n{text}")
