"""Ways in which transformers reaches sharded experts, other than a plain forward pass."""

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.ernie4_5_vl_moe import Ernie4_5_VLMoeTextConfig, Ernie4_5_VLMoeTextModel

from moe_integrations import full_state_dict, parallelize, serve_experts, shard_experts
from tests.huggingface.models import OURS, SMALL, assert_same, batch, share, step, tiny
from tests.ranks import run_ranks


def initialised(rank, kind, layout):
    config = tiny(kind).config
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, experts_implementation=OURS)
    if layout is not None:
        shard_experts(model, **layout)
    torch.manual_seed(2)
    model.to_empty(device="cpu").init_weights()
    return full_state_dict(model)


@pytest.mark.slow_except("mixtral-layout0")
@pytest.mark.parametrize(("kind", "layout"), [("mixtral", {}), ("gpt_oss", {"expert_slices": 2})])
def test_initialising_after_sharding_draws_the_weights_of_one_process(kind, layout):
    expected = initialised(0, kind, None)
    torch.testing.assert_close(run_ranks(2, initialised, kind, layout)[0], expected, rtol=0, atol=0)


def with_a_draft(rank):
    stock, model, draft = (
        tiny("olmoe", experts, output_router_logits=False).eval()
        for experts in ("eager", OURS, OURS)
    )
    shard_experts(model)
    shard_experts(draft)
    prompt, length = batch(slice(rank, rank + 1))["input_ids"], {"max_new_tokens": 2 + 4 * rank}
    expected = stock.generate(prompt, **length)
    assert torch.equal(model.generate(prompt, assistant_model=draft, **length), expected)

    def on_rank_0_alone():
        with serve_experts(model):
            if rank == 0:
                draft.generate(prompt, **length)

    with pytest.raises(ValueError, match="ModuleList of all sharded models"):
        on_rank_0_alone()


@pytest.mark.slow
def test_a_sharded_draft_model():
    run_ranks(2, with_a_draft)


def trained_on_images(rank, layout):
    """Only the first row has an image, and only in the first step."""
    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
    experts = {"moe_intermediate_size": [8, 4], "moe_k": 2, "moe_num_experts": 4}
    config = Ernie4_5_VLMoeTextConfig(
        **SMALL | experts | {"hidden_size": 32},
        mlp_layer_types=["sparse"] * 2,
        rope_parameters=rope,
    )
    implementation = "eager" if layout is None else OURS
    model = wrapper = Ernie4_5_VLMoeTextModel._from_config(
        config, experts_implementation=implementation
    )
    ids, rows = batch()["input_ids"], slice(None)
    if layout is not None:
        wrapper = parallelize(model, **layout, wrapper_options={"find_unused_parameters": True})
        rows = share(rank, 2)
    for images in (3, 0):
        kinds = torch.zeros_like(ids)
        kinds[0, :images] = 1
        loss = wrapper(ids[rows], moe_mm_token_type_ids=kinds[rows]).last_hidden_state.sin().mean()
        vision = model.layers[0].mlp.vision_moe.experts.down_proj
        assert step(model, loss, lambda p=vision: p.grad is not None) == bool(images)
    return full_state_dict(model)


@pytest.mark.slow_except("{}")
@pytest.mark.parametrize("layout", [{}, {"expert_parallel": 1}], ids=str)
def test_a_rank_whose_batch_is_all_text(layout):
    assert_same(run_ranks(2, trained_on_images, layout)[0], trained_on_images(0, None))
