"""`moe_trainer` on two ranks against the stock trainers in one process."""

import math

import pytest
import torch
import transformers
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from moe_integrations import MoE, add_aux_loss, expert_ranks, shard_experts
from moe_integrations.huggingface import from_pretrained, moe_trainer, upcycle
from tests.huggingface.models import assert_same, continued, tiny
from tests.huggingface.trainers import arguments_for, build, granite, lora, outcome, saved
from tests.ranks import run_ranks

pytestmark = pytest.mark.usefixtures("reused_ranks")
CHECKPOINTING = {"gradient_checkpointing": True}
FSDP = {"fsdp": True}
# A large epsilon keeps Adam from magnifying rounding.
ADAMW = {"optim": "adamw_torch_fused", "optim_args": None, "adam_epsilon": 1e-2}
BEST = {"load_best_model_at_end": True, "save_total_limit": 1, "eval_steps": 1}
# The trainer, how the model is given, whether with LoRA, our options, and both sides' arguments.
CASES = {
    "trainer": ("trainer", "sharded", False, {}, {}),
    "trainer-lora": ("trainer", "whole", True, {}, CHECKPOINTING),
    "trainer-replicas": ("trainer", "whole", False, {"expert_parallel": 1}, {"max_grad_norm": 0}),
    "trainer-slices": ("trainer", "whole", False, {"expert_slices": 2}, {}),
    "trainer-fsdp": ("trainer", "sharded", False, FSDP, CHECKPOINTING),
    "trainer-adamw": ("trainer", "whole", False, FSDP, ADAMW | {"learning_rate": 1e-2}),
    "trainer-lora-fsdp": ("trainer", "whole", True, FSDP | {"expert_parallel": 1}, {}),
    "trainer-smoothing": ("trainer", "whole", False, FSDP, {"label_smoothing_factor": 0.1}),
    "sft": ("sft", "sharded", False, {}, {}),
    "sft-flat": ("sft", "sharded", False, {}, {"padding_free": True, "max_length": None}),
    "sft-lora": ("sft", "sharded", True, {}, {}),
    "sft-lora-fsdp": ("sft", "sharded", True, FSDP, {}),
    "sft-name": ("sft", "name", False, FSDP, {}),
    "dpo": ("dpo", "name", False, {}, {}),
    "dpo-lora": ("dpo", "whole", True, {}, {}),
}


def run(_, folder, case, name, resume=None, rebalance_every=0, **more):
    """A run named "stock" is of the stock class."""
    kind, given, with_lora, options, arguments = CASES[case]
    model, peft = str(folder / "model"), {}
    if given == "sharded" and name != "stock":
        model = from_pretrained(model)
    elif given != "name":
        model = AutoModelForCausalLM.from_pretrained(model)
    if with_lora and kind == "trainer":
        torch.manual_seed(0)
        model = get_peft_model(model, lora())
    elif with_lora:
        peft = {"peft_config": lora()}
    on_ranks = torch.distributed.is_initialized()
    options = options | {"rebalance_every": rebalance_every} if on_ranks else {}
    ours = None if name == "stock" else options
    trainer = build(kind, model, folder / name, ours, arguments | more, **peft)
    result = outcome(trainer, resume and folder / resume)
    if (reference := getattr(trainer, "ref_model", None)) is not None:
        experts = reference.model.layers[0].block_sparse_moe.experts
        result["reference_experts"] = len(experts.down_proj)
    return result | {"ranks": {n: r.tolist() for n, r in expert_ranks(trainer.model).items()}}


def assert_same_run(actual, expected):
    assert_same(actual["weights"], expected["weights"])
    assert_same(actual["logs"], expected["logs"])


@pytest.mark.slow_except("trainer")
@pytest.mark.parametrize("case", CASES)
def test_two_ranks_end_where_stock_does_and_so_does_a_resumed_run(case, tmp_path):
    saved(tmp_path / "model")
    stock = run(0, tmp_path, case, "stock")
    for ours in run_ranks(2, run, tmp_path, case, "two"):
        assert_same_run(ours, stock)
    if case == "dpo":
        assert (ours["reference_experts"], stock["reference_experts"]) == (2, 4)
    assert_same_run(run(0, tmp_path, case, "one", resume="two/checkpoint-2"), stock)
    # Stock's optimizer state has no names, so it does not fit the groups of FSDP2.
    start = "one/checkpoint-3" if "fsdp" in CASES[case][3] else "stock/checkpoint-1"
    resumed, _ = run_ranks(2, run, tmp_path, case, "again", start)
    assert_same_run(resumed, stock)


def best_of_a_rebalanced_run(rank, folder, case, highest):
    return run(rank, folder, case, "two", rebalance_every=2, greater_is_better=highest, **BEST)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["trainer", "trainer-fsdp", "trainer-lora"])
def test_the_best_model_is_loaded_after_experts_have_moved(case, tmp_path):
    model = granite()
    for block in model.model.layers:  # At first, all tokens take the same two experts.
        block.block_sparse_moe.router.weight.data.zero_()
    saved(tmp_path / "model", model=model)
    stock = run(0, tmp_path, case, "stock", eval_steps=1)
    losses = {step: stock["logs"][f"eval_loss at {step}"] for step in range(1, 5)}
    highest = losses[1] > losses[4]  # So that the best is not the last.
    ours, _ = run_ranks(2, best_of_a_rebalanced_run, tmp_path, case, highest)
    assert any(ranks != [0, 0, 1, 1] for ranks in ours["ranks"].values())
    best = (max if highest else min)(losses, key=losses.get)
    assert [path.name for path in (tmp_path / "two").glob("checkpoint-*")] == [f"checkpoint-{best}"]
    assert_same(ours["logs"], stock["logs"])
    (file,) = (tmp_path / "stock" / f"checkpoint-{best}").glob("*.safetensors")
    assert_same(ours["weights"], load_file(file))


class AddingByHand(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        if model.training:
            loss = add_aux_loss(model, loss, scale=1 / self.current_gradient_accumulation_steps)
        return (loss, outputs) if return_outputs else loss


def run_upcycled(_, folder, kind, name, resume=None):
    model = str(folder / "model") if kind == "sft" else from_pretrained(folder / "model")
    trainer = build(kind, model, folder / name, {}, CHECKPOINTING)
    assert isinstance(trainer.model.model.layers[0].mlp, MoE)
    weights = outcome(trainer, resume)["weights"]
    assert trainer.state.log_history[0]["aux_loss"] > 0
    return weights


@pytest.mark.slow
def test_an_upcycled_model_gets_its_auxiliary_loss_once(tmp_path):
    saved(tmp_path / "model", model=upcycle(tiny("llama", None, head_dim=8), 4, balance_weight=1))
    by_hand = build("trainer", from_pretrained(tmp_path / "model"), tmp_path / "stock")
    by_hand.__class__ = AddingByHand
    expected = outcome(by_hand)["weights"]
    for kind in ("trainer", "sft"):
        assert_same(run_ranks(2, run_upcycled, tmp_path, kind, kind)[0], expected)
    resume = tmp_path / "trainer" / "checkpoint-2"
    assert_same(run_ranks(2, run_upcycled, tmp_path, "trainer", "again", resume)[0], expected)


def upcycled_now(folder):
    return upcycle(AutoModelForCausalLM.from_pretrained(folder / "dense"), 4)


def prefer_to_the_dense_model(_, folder):
    trainer = build("dpo", upcycled_now(folder), folder / "dpo", {}, {"max_steps": 1})
    assert not isinstance(trainer.ref_model.model.layers[0].mlp, MoE)
    return outcome(trainer)["logs"]["loss at 1"]


@pytest.mark.slow
def test_a_model_that_is_upcycled_in_memory(tmp_path):
    saved(tmp_path / "dense", tiny("llama", None, head_dim=8))
    losses = run_ranks(2, prefer_to_the_dense_model, tmp_path)
    assert losses == pytest.approx([math.log(2)] * 2, abs=1e-4)
    adapters = LoraConfig(target_modules=["q_proj"])
    with pytest.raises(ValueError, match="save_pretrained after upcycle"):
        build("sft", upcycled_now(tmp_path), tmp_path, {}, peft_config=adapters)


def tune_an_adapter_further(_, folder, name, resume=None):
    model = from_pretrained(folder / "first" / "final")
    for key, parameter in model.named_parameters():
        parameter.requires_grad_("lora_" in key)
    return outcome(build("trainer", model, folder / name, {}), resume)


@pytest.mark.slow
def test_a_finished_adapter_trains_on_and_resumes(tmp_path):
    saved(tmp_path / "model")
    run(0, tmp_path, "trainer-lora", "first", max_steps=1)
    expected = tune_an_adapter_further(0, tmp_path, "one")
    start = tmp_path / "one" / "checkpoint-2"
    assert_same_run(run_ranks(2, tune_an_adapter_further, tmp_path, "two", start)[0], expected)


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.moe = torch.nn.Linear(4, 4), MoE(4, 4, 4, balance_weight=1)

    def forward(self, x):
        return {"loss": (self.moe(self.first(x)) - x).square().mean()}


def run_plain(_, folder, resume=None):
    rows = [{"x": x} for x in torch.randn(8, 4, generator=torch.Generator().manual_seed(0))]
    args = arguments_for(transformers.TrainingArguments, folder, {"eval_strategy": "no"})
    return outcome(moe_trainer(transformers.Trainer)(Regression(), args, None, rows), resume)


@pytest.mark.slow
def test_a_model_that_is_not_of_transformers(tmp_path):
    expected = run_plain(0, tmp_path / "one")
    resumed, _ = run_ranks(2, run_plain, tmp_path / "two", tmp_path / "one" / "checkpoint-1")
    assert_same_run(resumed, expected)


def generate_after_training(rank, folder, fsdp):
    arguments = {"max_steps": 1, "save_strategy": "no", "fsdp": fsdp}
    trainer = build("trainer", from_pretrained(folder / "model"), folder / "two", {}, arguments)
    before = trainer.evaluate()["eval_loss"]
    outcome(trainer)
    assert hasattr(trainer.model, "unshard") == bool(fsdp)
    assert trainer.evaluate()["eval_loss"] != before
    return continued(trainer.model, rank, 2 + 3 * rank)


@pytest.mark.slow
@pytest.mark.parametrize("fsdp", [None, True])
def test_ranks_evaluate_before_training_and_generate_after_it(fsdp, tmp_path):
    saved(tmp_path / "model")
    texts = run_ranks(2, generate_after_training, tmp_path, fsdp)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "two" / "final")
    assert texts == [continued(model, rank, 2 + 3 * rank) for rank in range(2)]


def give_a_sharded_model_to_stock(_, folder):
    model = get_peft_model(from_pretrained(folder / "model"), lora())
    before = {name: p.clone() for name, p in model.named_parameters()}
    with pytest.raises(ValueError, match="moe_trainer"):
        build("trainer", model, folder / "run").train()
    with pytest.raises(ValueError, match="moe_trainer"):
        Accelerator(cpu=True).prepare(model)
    for prepare in (Accelerator._prepare_fsdp2, Accelerator._prepare_deepspeed):
        with pytest.raises(ValueError, match="moe_trainer"):
            prepare(Accelerator(cpu=True), model)
    assert_same(dict(model.named_parameters()), before)

    layers = torch.nn.Sequential(torch.nn.Linear(4, 4), MoE(4, 4, 4))
    wrapped = Accelerator(cpu=True).prepare(layers)
    shard_experts(layers)  # Too late for a guard in `prepare`.
    with pytest.raises(ValueError, match="moe_trainer"):
        wrapped(torch.ones(2, 4))


def test_the_stock_trainer_and_accelerate_refuse_a_sharded_model(tmp_path):
    saved(tmp_path / "model")
    run_ranks(2, give_a_sharded_model_to_stock, tmp_path)


def test_bad_input(tmp_path):
    with pytest.raises(TypeError, match="must be Trainer or a subclass"):
        moe_trainer(dict)
    with pytest.raises(TypeError, match="expert_paralel"):
        moe_trainer(transformers.Trainer, expert_paralel=2)
    with pytest.raises(ValueError, match="rebalance_every is -1"):
        moe_trainer(transformers.Trainer, rebalance_every=-1)
    dense = AutoModelForCausalLM.from_pretrained(saved(tmp_path / "dense", tiny("llama", None)))
    with pytest.raises(ValueError, match="needs upcycle first"):
        build("trainer", dense, tmp_path, {})
    model = from_pretrained(saved(tmp_path / "model"))
    with pytest.raises(ValueError, match="does not work with save_on_each_node"):
        build("trainer", model, tmp_path, {}, {"save_on_each_node": True})
    with pytest.raises(ValueError, match="does not work with sync_ref_model"):
        build("dpo", model, tmp_path, {"rebalance_every": 2}, {"sync_ref_model": True})
    with pytest.raises(ValueError, match="it is of another model"):
        build("trainer", model, tmp_path, {}).train(str(tmp_path / "dense"))
