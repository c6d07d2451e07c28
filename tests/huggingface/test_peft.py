import contextlib

import pytest
import torch

from moe_integrations import (
    EvenBatches,
    parallelize,
    rebalance_experts,
    routing_stats,
    shard_experts,
)
from moe_integrations.huggingface import from_pretrained
from tests.huggingface.models import assert_same, batch, continued, gradients, share, step, tiny
from tests.parallel.layouts import shuffled_maps, skewed_loads
from tests.ranks import run_ranks

peft = pytest.importorskip("peft")


def adapted(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(
        r=2,
        target_modules=["q_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        init_lora_weights=False,
    )
    return peft.get_peft_model(model, config)


def test_adapters_train_as_on_stock():
    ours, stock = adapted(tiny("qwen3_moe")), adapted(tiny("qwen3_moe", "eager"))
    for model in (ours, stock):
        model(**batch()).loss.backward()
    assert sum(".experts." in name for name in gradients(ours)) == 8
    assert_same(gradients(ours), gradients(stock))


def moved_between_steps(rank, with_adapters, folder):
    with shuffled_maps():
        model = from_pretrained(folder)
    ddp = parallelize(model := adapted(model) if with_adapters else model)
    for seed in range(2):
        step(model, ddp(**batch(share(rank, 2))).loss)
        report = rebalance_experts(ddp, loads=skewed_loads(ddp, seed))
        assert [name for name, one in report.items() if one.experts_moved] == [*routing_stats(ddp)]
    return model(**batch()).logits.detach()


@pytest.mark.slow_except("True")
@pytest.mark.parametrize("with_adapters", [False, True])
def test_experts_load_into_any_map_and_move(with_adapters, tmp_path):
    (stock := tiny("qwen3_moe", "eager")).save_pretrained(tmp_path)
    stock = adapted(stock) if with_adapters else stock
    for _ in range(2):
        step(stock, stock(**batch()).loss)
    for logits in run_ranks(2, moved_between_steps, with_adapters, tmp_path):
        torch.testing.assert_close(logits, stock(**batch()).logits, rtol=1e-3, atol=1e-3)


def train_generate_merge(rank, kind, layout, adapt_first, folder):
    model = adapted(tiny(kind) if adapt_first else from_pretrained(folder / "base", **layout))
    ddp = parallelize(model, **layout)
    for inputs, weight in EvenBatches([batch()] * (1 - rank), ddp):  # Rank 1 only has experts.
        step(model, weight * ddp(**inputs).loss)
    model.save_pretrained(folder / "adapter", is_main_process=rank == 0)
    model.config.output_router_logits = False
    text = continued(model.eval(), 0, 1 + 6 * rank)
    model.merge_and_unload().save_pretrained(folder / "merged")
    return text


@pytest.mark.slow_except("qwen3_moe-layout0-False")
@pytest.mark.parametrize(
    ("kind", "layout", "adapt_first"),
    [("qwen3_moe", {}, False), ("olmoe", {"expert_slices": 2, "slice_mode": "model"}, True)],
)
def test_adapters_of_sharded_experts(kind, layout, adapt_first, tmp_path):
    tiny(kind).save_pretrained(tmp_path / "base")
    texts = run_ranks(2, train_generate_merge, kind, layout, adapt_first, tmp_path)

    stock = adapted(tiny(kind, "eager"))
    step(stock, stock(**batch()).loss)
    loaded = peft.PeftModel.from_pretrained(tiny(kind, "eager"), tmp_path / "adapter")
    assert_same(loaded.state_dict(), stock.state_dict())
    stock.config.output_router_logits = False
    assert texts == [continued(stock.eval(), 0, tokens) for tokens in (1, 7)]
    merged = stock.merge_and_unload()
    assert_same(type(merged).from_pretrained(tmp_path / "merged").state_dict(), merged.state_dict())


def refuse(rank):
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj_bias"])
    with pytest.raises(ValueError, match="down_proj_bias is for 1 experts"):
        shard_experts(peft.get_peft_model(tiny("gpt_oss"), config))


def test_adapters_that_cannot_be_sharded():
    run_ranks(2, refuse)


def with_trained_experts(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["experts"])
    return peft.get_peft_model(model, config)


def train_and_save(rank, folder):
    for name, options in {"ddp": {"expert_slices": 2}, "fsdp": {"fsdp": True}}.items():
        model = with_trained_experts(tiny("olmoe"))
        wrapper = parallelize(model, **options)
        for inputs, weight in EvenBatches([batch()] * (1 - rank), wrapper):
            step(model, weight * wrapper(**inputs).loss)
        model.save_pretrained(folder / name, is_main_process=rank == 0)
        with pytest.raises(ValueError, match="only this rank's experts"):
            model.save_pretrained(folder / "shard", state_dict=model.state_dict())

    for model in (adapted(tiny("olmoe")), with_trained_experts(tiny("olmoe"))):
        shard_experts(model)
        base = model.disable_adapter() if rank else contextlib.nullcontext()
        with base, pytest.raises(ValueError, match="disagree on the MoE layer's call"):
            model(**batch())


@pytest.mark.slow
def test_experts_that_an_adapter_trains_are_saved_whole_and_never_mixed_with_the_base(tmp_path):
    run_ranks(2, train_and_save, tmp_path)
    stock = with_trained_experts(tiny("olmoe", "eager"))
    step(stock, stock(**batch()).loss)
    for name in ("ddp", "fsdp"):
        loaded = peft.PeftModel.from_pretrained(tiny("olmoe", "eager"), tmp_path / name)
        assert_same(loaded.state_dict(), stock.state_dict())
