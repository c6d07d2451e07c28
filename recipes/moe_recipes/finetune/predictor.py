"""The fine-tuned model of a checkpoint, ready to predict text."""

import json
from typing import Any

from torch import Tensor

from moe_recipes.corpus.sampling import Predictor, load_weights
from moe_recipes.training.checkpoint import KEY


def load_predictor(contents: dict[str, Any], _: int) -> Predictor:
    from moe_recipes.finetune.model import from_config  # transformers is optional.

    model = from_config(json.loads(contents[KEY]["transformers_config"]))
    load_weights(model, contents, "model.")

    def predict(tokens: Tensor, cache: Any) -> tuple[Tensor, Any]:
        output = model(tokens, cache=cache, use_cache=True)
        return output.logits, output.cache

    return predict
