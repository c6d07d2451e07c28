"""`routing_stats`, `record_routing` and `RoutingMonitor` on transformers models."""

import lightning.pytorch as pl
import pytest
import torch
from peft import LoraConfig, get_peft_model

from moe_integrations import expert_ranks, parallelize, record_routing, routing_stats
from moe_integrations.huggingface import upcycle
from moe_integrations.lightning import RoutingMonitor
from tests.huggingface.models import SPARSE, assert_same, batch, gradients, share, tiny
from tests.ranks import run_ranks

NAMES = ["model.layers.0.mlp.experts", "model.layers.1.mlp.experts"]


def chosen_by_routers(model, rows=slice(None)):
    """By transformers' own record of the logits."""
    logits = model(**batch(rows), output_router_logits=True).router_logits
    return dict(zip(NAMES, (layer.topk(2).indices for layer in logits), strict=True))


def counts_of(stats):
    return {name: layer["counts"] for name, layer in stats.items()}


def counted(chosen):
    return {name: ids.flatten().bincount(minlength=4) for name, ids in chosen.items()}


@pytest.mark.parametrize("implementation", ["moe_integrations", "eager"])
def test_a_whole_model_is_recorded_once_a_call(implementation):
    model = tiny("mixtral", implementation).train()
    model.gradient_checkpointing_enable()
    with record_routing(model) as recorded:
        model(**batch()).loss.backward()
    assert_same(recorded, {name: [ids] for name, ids in chosen_by_routers(model).items()})


def test_a_whole_model_has_statistics_or_says_why_not():
    model = tiny("mixtral")
    assert routing_stats(model) == {}
    expected = counted(chosen_by_routers(model))
    stats = routing_stats(model)
    assert_same(counts_of(stats), expected)
    assert [(int(layer["tokens"]), int(layer["drops"])) for layer in stats.values()] == [
        (28, 0)
    ] * 2
    with pytest.warns(UserWarning, match="set_experts_implementation"):
        routing_stats(tiny("mixtral", "eager"))


def test_without_the_adapter_it_says_what_to_import(monkeypatch):
    monkeypatch.setattr("moe_integrations.layer.observe.OBSERVERS", [])
    with pytest.warns(UserWarning, match="import moe_integrations.huggingface"):
        assert routing_stats(tiny("mixtral", "eager")) == {}


def observe_sharded(rank, expert_parallel):
    model = tiny("mixtral")
    ddp = parallelize(model, expert_parallel)
    with record_routing(ddp) as recorded:
        ddp(**batch(share(rank, 2))).loss.backward()
    assert list(expert_ranks(ddp)) == NAMES
    with_gradients = counts_of(routing_stats(ddp))
    with (
        torch.no_grad(),
        record_routing(ddp, replay={n: [(c[0] + 1) % 4] for n, c in recorded.items()}),
    ):
        ddp(**batch(share(rank, 2)))
    return recorded, with_gradients, counts_of(routing_stats(ddp))


@pytest.mark.slow_except("2")
@pytest.mark.parametrize("expert_parallel", [2, 1])
def test_a_sharded_model_counts_all_ranks_in_a_call_with_gradients(expert_parallel):
    whole = tiny("mixtral", "eager")
    for rank, results in enumerate(run_ranks(2, observe_sharded, expert_parallel)):
        own = chosen_by_routers(whole, share(rank, 2))
        replayed = counted({name: (ids + 1) % 4 for name, ids in own.items()})
        expected = {n: [ids] for n, ids in own.items()}, counted(chosen_by_routers(whole)), replayed
        assert_same(results, expected)


def build(kind):
    if kind == "upcycled":
        return upcycle(tiny("llama", None), 4, balance_weight=0)
    if kind == "lora":
        return get_peft_model(
            tiny("mixtral"),
            LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj"]),
        )
    return tiny(kind, **{"num_local_experts": 4} if kind == "granitemoe" else {})


@pytest.mark.parametrize("kind", [*SPARSE, "granitemoe", "upcycled", "lora"])
def test_a_replay_of_the_own_choice_changes_nothing_and_another_is_followed(kind):
    def train(replay, checkpointing=False):
        model = build(kind).train()
        if checkpointing:
            model.gradient_checkpointing_enable()
        with record_routing(model, replay=replay) as recorded:
            (loss := model(**batch(), output_router_logits=False).loss).backward()
        return recorded, loss, gradients(model)

    plain = train(None)
    assert_same(train(plain[0]), plain)
    other = {name: [(calls[0] + 1) % 4] for name, calls in plain[0].items()}
    replayed = train(other)
    assert_same(replayed[0], other)
    assert_same(train(other, checkpointing=True), replayed)


def test_the_router_weighs_replayed_ids_afresh():
    model, ids, x = tiny("mixtral"), torch.tensor([[3, 0], [1, 2], [0, 2]]), torch.randn(1, 3, 16)
    block = model.model.layers[0].mlp
    weights = (x[0] @ block.gate.weight.T).gather(1, ids).softmax(1)
    expected = block.experts(x[0], ids, weights)
    with record_routing(model, replay={NAMES[0]: [ids]}):
        y = block(x)[0]
    assert_same(y, expected)
    assert_same(*(torch.autograd.grad(out.sum(), block.gate.weight) for out in (y, expected)))


@pytest.mark.parametrize(
    ("replay", "message"),
    [
        ({"layer": []}, "replay names 'layer'"),
        ({NAMES[0]: []}, "called more often"),
        ({NAMES[0]: [torch.zeros(28, 2)]}, "integer tensors"),
        ({NAMES[0]: [torch.zeros(5, 2).long()]}, "a row for each of its 28 tokens"),
    ],
)
def test_a_replay_that_does_not_fit_raises_and_leaves_no_trace(replay, message):
    model = tiny("mixtral")
    before = model(**batch()).logits
    with pytest.raises(ValueError, match=message), record_routing(model, replay=replay):
        model(**batch())
    assert_same(model(**batch()).logits, before)


class Tuning(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = tiny("mixtral")
        self.model.model.layers[0].mlp.gate.weight.data.zero_()  # All tokens take the same two.

    def training_step(self, inputs):
        return self.model(**inputs).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def test_the_monitor_logs_the_load_and_warns_of_dead_experts():
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = pl.Trainer(accelerator="cpu", max_steps=2, callbacks=[RoutingMonitor(2)], **off)
    with pytest.warns(UserWarning, match=f"In 'model.{NAMES[0]}', experts .* got no token"):
        trainer.fit(Tuning(), torch.utils.data.DataLoader([batch()] * 2, None))
    assert trainer.callback_metrics[f"routing/model.{NAMES[0]}/max_load"] == 2
