"""Tiny transformers models for the `finetune` recipe, and what stock makes of them."""

import json
import shutil

import pytest
import torch
from torch.nn import functional as F

from tests.recipes.runs import TEXT

transformers = pytest.importorskip("transformers")
pytest.importorskip("moe_integrations.huggingface")  # It registers the upcycled types.

SIZES = {"vocab_size": 288, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 64}
SIZES |= {"tie_word_embeddings": True, "initializer_range": 0.3}
MORE = {"llama": {}, "mixtral": {"num_local_experts": 4, "router_aux_loss_coef": 0.1}, "gemma": {}}
RUN = ["recipe=finetune", "data.context=16", "trainer.max_steps=4", "optimizer.lr=0.02"]
RUN += ["optimizer.warmup_steps=0", "trainer.log_every=1", "logger=csv"]


def save_models(folder, tokenizer_folder):
    for kind, more in MORE.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **SIZES, **more)
        shutil.copytree(tokenizer_folder, folder / kind)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / kind)
    return folder


def load(folder):
    kinds = transformers.AutoModelForCausalLM, transformers.AutoTokenizer
    return [kind.from_pretrained(folder) for kind in kinds]


@torch.no_grad()
def val_loss_of(folder):
    model, tokenizer = load(folder)
    tokens = torch.tensor(tokenizer.encode(TEXT, add_special_tokens=False))
    held_out = tokens[-(len(tokens) // 10) :]
    logits = torch.cat([model(window[None]).logits[0] for window in held_out[:-1].split(16)])
    return pytest.approx(F.cross_entropy(logits, held_out[1:]).item(), abs=1e-4)


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
