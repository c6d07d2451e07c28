"""The decoder of a checkpoint, ready to predict text."""

from typing import Any

from torch import Tensor

from moe_integrations import quantize_experts
from moe_recipes.corpus.sampling import Predictor, load_weights
from moe_recipes.lm.config import ModelConfig
from moe_recipes.lm.model import Decoder
from moe_recipes.training.checkpoint import KEY
from moe_recipes.training.config import RouterConfig


def load_decoder(contents: dict[str, Any], vocabulary: int) -> Decoder:
    """It drops no token, since a capacity would make a token's output depend on the cache."""
    options = contents[KEY]["config"]
    router = RouterConfig(
        **options["router"] | {"capacity_factor": 0, "eval_capacity_factor": None}
    )
    decoder = Decoder(ModelConfig(**options["model"]), router, vocabulary)
    load_weights(decoder, contents, "decoder.")
    return decoder


def load_predictor(
    contents: dict[str, Any], vocabulary: int, quantize: str | None = None
) -> Predictor:
    decoder = load_decoder(contents, vocabulary)
    if quantize:
        quantize_experts(decoder, quantize)

    def predict(tokens: Tensor, cache: Any) -> tuple[Tensor, Any]:
        return decoder(tokens, cache := cache or {}), cache

    return predict
