import copy
import json
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
)

from moe_integrations import MoE, add_aux_loss, parallelize, routing_stats
from moe_integrations.huggingface import from_pretrained, upcycle
from tests.huggingface.models import assert_same, batch, continued, gradients, share, step, tiny
from tests.ranks import run_ranks

SAMPLE = Path(__file__).parents[1] / "samples" / "upcycled-v1"


def dense(kind="llama", **options):
    return tiny(kind, None, head_dim=8, **options)


@pytest.mark.parametrize(
    ("kind", "top_k", "options"),
    [
        ("llama", 2, {"mlp_bias": True, "tie_word_embeddings": True}),
        ("mistral", 1, {"hidden_act": "gelu"}),
        ("qwen2", 3, {}),
        ("qwen3", 2, {}),
    ],
)
def test_logits_stay_and_a_trained_model_loads_again(kind, top_k, options, tmp_path):
    model = dense(kind, **options)
    logits = model(**batch()).logits
    upcycle(model, 4, top_k, z_weight=0.5)
    assert all(isinstance(block.mlp, MoE) for block in model.model.layers)
    with torch.no_grad():
        assert_same(model(**batch()).logits, logits)

    step(model, add_aux_loss(model, model(**batch()).loss))
    model.eval().save_pretrained(tmp_path)
    loaded, info = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert loaded.model.layers[0].mlp.z_weight == 0.5
    for twin in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert_same(twin(**batch()).logits, model(**batch()).logits)
    assert continued(loaded, 0, 3) == continued(model, 0, 3)


def test_dtype_mode_frozen_weights_and_a_shared_config_are_kept():
    model = dense().bfloat16().eval().requires_grad_(False)
    config = model.config
    layer = upcycle(model, 2).model.layers[0].mlp
    assert {p.dtype for p in layer.parameters()} == {torch.bfloat16}
    assert [n for n, p in layer.named_parameters() if p.requires_grad] == ["router.weight"]
    assert not layer.training
    assert (config.model_type, model.model.config.model_type) == ("llama", "upcycled_llama")


@pytest.mark.parametrize("auto", [AutoModel, AutoModelForSequenceClassification])
def test_the_first_format_loads_under_other_heads(auto):
    experts = auto.from_pretrained(SAMPLE).base_model.layers[0].mlp.experts
    assert_same(experts.w_out, torch.arange(8.0).view(2, 2, 2))


def test_no_folder_names_the_dense_class(tmp_path):
    upcycle(dense(), 2).save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())
    assert stored["architectures"] == ["UpcycledLlamaForCausalLM"]
    assert AutoConfig.from_pretrained(SAMPLE).architectures == ["UpcycledLlamaModel"]


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_padding_changes_neither_the_auxiliary_loss_nor_its_gradient(reentrant):
    def train(padding):
        model, ids = upcycle(dense(), 4, balance_weight=1, z_weight=1).train(), batch()["input_ids"]
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        total = 0
        for extra in padding:  # The second call must not change the mask of the first.
            mask = nn.functional.pad(torch.ones_like(ids), (0, extra)) if extra else None
            total += model(nn.functional.pad(ids, (0, extra)), mask).logits[:, :7].mean()
        (total := add_aux_loss(model, total)).backward()
        return total, gradients(model), routing_stats(model)

    assert_same(train([5, 2]), train([0, 0]))


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match="format 2; this release reads 1"):
        AutoModel.from_pretrained(SAMPLE, upcycled={"format": 2})


def load_train_save(rank, folder):
    model = from_pretrained(folder / "before")
    assert len(model.model.layers[0].mlp.experts.w_in) == 2
    ddp = parallelize(model)
    step(model, add_aux_loss(ddp, ddp(**batch(share(rank, 2))).loss))
    model.save_pretrained(folder / "after")


def test_two_ranks_load_train_and_save(tmp_path):
    model = upcycle(dense(mlp_bias=True), 4)
    with torch.no_grad():
        for block in model.model.layers:
            block.mlp.experts.w_out += 0.1 * torch.randn_like(block.mlp.experts.w_out)
    model.save_pretrained(tmp_path / "before")
    run_ranks(2, load_train_save, tmp_path)
    step(model, add_aux_loss(model, model(**batch()).loss))
    after = AutoModelForCausalLM.from_pretrained(tmp_path / "after")
    assert_same(after.state_dict(), model.state_dict())


def with_a_wrapped_projection():
    model = dense()
    model.model.layers[1].mlp.up_proj = nn.Sequential(model.model.layers[1].mlp.up_proj)
    return model


@pytest.mark.parametrize(
    ("build", "arguments", "message"),
    [
        (lambda: tiny("mixtral"), (4,), "type 'mixtral'.*'llama', 'mistral', 'qwen2', 'qwen3'"),
        (lambda: dense("gemma"), (4,), "type 'gemma'"),
        (lambda: upcycle(dense(), 2), (4,), "type 'upcycled_llama'"),
        (lambda: nn.Linear(2, 2), (4,), "must be a transformers model"),
        (lambda: dense(hidden_act="relu"), (4,), "must be SiLU or exact GELU"),
        (with_a_wrapped_projection, (4,), "layers.1.mlp.up_proj is not a plain nn.Linear"),
        (dense, (0,), "num_experts is 0"),
        (dense, (2, 3), "top_k is 3"),
    ],
)
def test_bad_input_leaves_the_model_untouched(build, arguments, message):
    model = build()
    before = repr(model), repr(getattr(model, "config", None)), copy.deepcopy(model.state_dict())
    with pytest.raises((ValueError, TypeError), match=message):
        upcycle(model, *arguments)
    assert (repr(model), repr(getattr(model, "config", None))) == before[:2]
    assert_same(model.state_dict(), before[2])
