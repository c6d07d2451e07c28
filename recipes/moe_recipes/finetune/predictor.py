"""The fine-tuned model of a checkpoint or a folder, ready to predict text."""

import json
from pathlib import Path
from typing import Any

from torch import Tensor

from moe_integrations import quantize_experts
from moe_recipes.corpus.sampling import Predictor, TextModel, load_weights
from moe_recipes.corpus.tokenizer import PretrainedTokenizer
from moe_recipes.finetune.config import LoraConfig, ModelConfig
from moe_recipes.training.checkpoint import KEY


def load_predictor(contents: dict[str, Any], _: int, quantize: str | None = None) -> Predictor:
    from moe_recipes.finetune import lora, model  # transformers is optional.

    given = contents[KEY]["config"]["model"]
    if not given.get("lora", {}).get("rank"):
        tuned = model.from_config(json.loads(contents[KEY]["transformers_config"]))
    else:
        changes = {"name": contents[KEY]["base_model"], "lora": LoraConfig(**given["lora"])}
        lora.check_lora((options := ModelConfig(**given | changes)).lora)
        tuned = model.load_model(options, *model.read_config(options, 1), {})
        lora.leave_frozen_out_of_state(tuned)
    load_weights(tuned, contents, "model.")
    if quantize and quantize != given.get("quantize"):
        if model.holds_codes(tuned):
            raise ValueError(f"--quantize is {quantize}, but this run's experts are quantised")
        quantize_experts(tuned, quantize)
    return _predictor(tuned)


def is_model_folder(path: Path) -> bool:
    return (path / "config.json").is_file() or (path / "adapter_config.json").is_file()


def load_folder(folder: Path, quantize: str | None = None) -> TextModel:
    """A transformers model, or a PEFT adapter on its base."""
    tokenizer = PretrainedTokenizer(str(folder))
    from moe_recipes.finetune.model import from_folder

    model = from_folder(folder, quantize)
    context = getattr(model.config, "max_position_embeddings", 2**20)
    return TextModel(_predictor(model), tokenizer, context)


def _predictor(model: Any) -> Predictor:
    def predict(tokens: Tensor, cache: Any) -> tuple[Tensor, Any]:
        output = model(input_ids=tokens, cache=cache, use_cache=True)
        return output.logits, output.cache

    return predict
