"""Each routing rule and loss, by hand and on two ranks."""

import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from moe_integrations import (
    MoE,
    Routing,
    add_aux_loss,
    balance_on_step,
    end_balance_step,
    full_state_dict,
    parallelize,
    record_routing,
    routing_stats,
)
from moe_integrations.layer import statistics
from moe_integrations.routing import CosineRouter, ExpertChoice, GroupLimited, Router
from tests.models import DIM, assert_same, layer_with, loss_of, tokens
from tests.ranks import run_ranks

F64 = {"dtype": torch.float64}


def plain(experts, **options):
    """A router whose logits are its input."""
    router = Router(experts, experts, **options, **F64)
    router.weight.data = torch.eye(experts, **F64)
    return router


def logs(*rows):
    return torch.tensor(rows, **F64).log()


def assert_routes(routing, ids, weights):
    assert routing.ids.tolist() == ids
    assert_same(routing.weights, torch.tensor(weights, **F64))


def test_softmax_top_k_normalize_and_scale():
    x = logs([1, 3, 3, 1])
    assert_routes(plain(4)(x, None, 1), [[1]], [[3 / 8]])
    assert_routes(plain(4)(x, None, 3), [[1, 2, 0]], [[3 / 7, 3 / 7, 1 / 7]])
    assert_routes(plain(4, normalize=True, scale=2.5)(x, None, 1), [[1]], [[2.5]])
    assert_routes(plain(4, normalize=False)(x, None, 2), [[1, 2]], [[3 / 8, 3 / 8]])


def test_sigmoid():
    routing = plain(3, scores="sigmoid", normalize=False)(logs([1, 3, 1 / 3]), None, 2)
    assert_routes(routing, [[1, 0]], [[3 / 4, 1 / 2]])
    assert_same(routing.probs, torch.tensor([[1 / 3, 1 / 2, 1 / 6]], **F64))


def test_cosine_with_a_learned_temperature():
    router = CosineRouter(2, 2, projection_dim=2, temperature=0.5, **F64)
    router.projection.data, router.weight.data = torch.eye(2, **F64), 7 * torch.eye(2, **F64)
    x = torch.tensor([[3.0, 4]], **F64)
    logits = router(x, None, 1).logits
    assert_same(logits, torch.tensor([[1.2, 1.6]], **F64))
    assert torch.autograd.grad(logits.sum(), router.log_sharpness)[0].item() == pytest.approx(2.8)
    router.log_sharpness.data += 10
    assert_same(router.logits(x), torch.tensor([[60.0, 80]], **F64))


def test_noise_in_training_only():
    router, x = plain(4, noise=0.5), tokens(6, 0)[:, :4]
    torch.manual_seed(3)
    probs = router(x, None, 2).probs
    torch.manual_seed(3)
    assert_same(probs, (x + 0.5 * torch.randn(6, 4, **F64)).softmax(1))
    assert_same(router.eval()(x, None, 2).probs, x.softmax(1))


def test_group_limited():
    x = logs([8, 1, 5, 6, 2, 3])  # The groups score 9, 11 and 5, or by their best 8, 6 and 3.
    assert_routes(plain(6, choice=GroupLimited(3, 1))(x, None, 2), [[3, 2]], [[6 / 11, 5 / 11]])
    assert plain(6, choice=GroupLimited(3, 1, best_of=1))(x, None, 2).ids.tolist() == [[0, 1]]
    assert plain(6, choice=GroupLimited(3, 2))(x, None, 4).ids.tolist() == [[0, 3, 2, 1]]
    with pytest.raises(ValueError, match="groups is 4; it must divide the 6 experts"):
        plain(6, choice=GroupLimited(4, 1))
    with pytest.raises(ValueError, match="top_k is 3; it must be from 1 to 2"):
        plain(6, choice=GroupLimited(3, 1))(x, None, 3)


def test_expert_choice():
    router, x = plain(2, choice=ExpertChoice()), logs([9, 1], [1, 1], [1, 4])
    assert_routes(router(x, None, 1), [[0, -1], [0, 1], [-1, 1]], [[0.9, 0], [0.5, 0.5], [0, 0.8]])
    mask = torch.tensor([False, True, True])
    assert router(x, mask, 1).ids.tolist() == [[-1, -1], [0, -1], [-1, 1]]
    layer = MoE(2, 3, 2, 1, router=router, **F64)
    assert_same(layer(x, mask)[1:], layer(x[1:]))
    assert layer(x[:0]).shape == (0, 2)


@pytest.mark.parametrize(("groups", "top_groups"), [(1, 1), (4, 2)])
@pytest.mark.parametrize("normalize", [True, False])
def test_matches_deepseek_v3_in_transformers(groups, top_groups, normalize):
    deepseek = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")
    config = deepseek.DeepseekV3Config(
        hidden_size=DIM,
        n_routed_experts=16,
        num_experts_per_tok=3,
        n_group=groups,
        topk_group=top_groups,
        norm_topk_prob=normalize,
        routed_scaling_factor=2.5,
    )
    options = {"scores": "sigmoid", "normalize": normalize, "scale": 2.5, "bias_rate": 1e-3}
    ours = Router(DIM, 16, choice=GroupLimited(groups, top_groups), **options)
    theirs, x = deepseek.DeepseekV3TopkRouter(config), torch.randn(200, DIM)
    theirs.weight, theirs.e_score_correction_bias = ours.weight, ours.selection_bias.normal_(0, 0.3)
    _, weights, ids = theirs(x)
    routing, dense = ours(x, None, 3), torch.zeros(200, 16)
    torch.testing.assert_close(dense.scatter(1, *routing[:2]), dense.scatter(1, ids, weights))


def aux(x, k=1, mask=None, router=None, **options):
    layer = MoE(
        x.shape[-1],
        1,
        x.shape[-1],
        k,
        router=router or plain(x.shape[-1]),
        balance_weight=1.0,
        **options,
        **F64,
    )
    layer(x, mask)
    return add_aux_loss(layer, torch.zeros((), **F64)).item()


def test_switch_and_gshard_losses():
    x = logs([5, 3, 2], [5, 1, 4])  # P = (0.5, 0.2, 0.3); the choices are (0, 1) and (0, 2).
    assert aux(x, 2) == pytest.approx(3 * (0.5 / 2 + 0.2 / 4 + 0.3 / 4))
    assert aux(x, 2, balance_loss="gshard") == pytest.approx(3 * 0.5)
    assert aux(x, 2, z_weight=2.0) - aux(x, 2) == pytest.approx(2 * math.log(10) ** 2)


def test_load_and_importance():
    router = plain(
        2, noise=math.log(3)
    ).eval()  # The second logit is one deviation below the first.
    load = (0.5, (1 + math.erf(-1 / math.sqrt(2))) / 2)
    variations = [2 * ((a - b) / (a + b)) ** 2 for a, b in (load, (3, 1))]
    assert aux(logs([3, 1]), router=router, balance_loss="load_importance") == pytest.approx(
        sum(variations) / 2
    )


def test_sequence_scope_skips_empty_sequences():
    x = logs([[3, 1], [3, 1]], [[1, 9], [1, 9]], [[1, 1], [1, 1]])
    mask = torch.tensor([[True, True], [True, False], [False, False]])
    assert aux(x, mask=mask, balance_scope="sequence") == pytest.approx((2 * 0.75 + 2 * 0.9) / 2)
    assert aux(x, mask=mask) == pytest.approx(2 * (2 / 3 * 1.6 / 3 + 1 / 3 * 1.4 / 3))


def test_step_scope_adds_up_counts_until_the_step():
    layer = MoE(2, 1, 2, 1, router=plain(2), balance_weight=1.0, balance_scope="step", **F64)
    balance_on_step(layer, optimizer := torch.optim.SGD(layer.parameters(), 0.0))

    def loss(x):
        (total := add_aux_loss(layer, 0 * layer(x).sum())).backward()
        return total.item()

    assert loss(logs([3, 1], [3, 1], [3, 1])) == pytest.approx(2 * 0.75)
    assert loss(logs([1, 9])) == pytest.approx(2 * (3 / 4 * 0.1 + 1 / 4 * 0.9))
    optimizer.step()
    assert loss(logs([1, 9])) == pytest.approx(2 * 0.9)


def by_rank(rank):
    layer = MoE(2, 1, 2, 1, router=plain(2), balance_weight=1.0, balance_scope="rank", **F64)
    xs = logs([3, 1], [3, 1]), logs([1, 9])
    ddp = parallelize(layer)
    (loss := add_aux_loss(ddp, 0 * ddp(xs[rank]).sum())).backward()
    weight = torch.eye(2, **F64).requires_grad_()
    expected = sum(2 * (x @ weight.T).softmax(1)[:, r].mean() for r, x in enumerate(xs)) / 2
    assert loss.item() == pytest.approx((2 * 0.75 + 2 * 0.9) / 2)
    assert_same(layer.router.weight.grad, torch.autograd.grad(expected, weight)[0])


def test_rank_scope_is_the_mean_of_each_rank_s_loss():
    run_ranks(2, by_rank)


def test_the_bias_steers_the_choice_but_not_the_weights():
    router = plain(2, bias_rate=0.3)
    layer, x = MoE(2, 1, 2, 1, router=router, balance_weight=0, **F64), logs([3, 1])
    layer(x)
    with torch.no_grad():
        layer(logs([1, 3], [1, 3]))  # Counts only in training, with gradients.
    layer.eval()(logs([1, 3], [1, 3]))
    end_balance_step(layer)
    end_balance_step(layer)
    assert router.selection_bias.tolist() == pytest.approx([-0.3, 0.3])
    assert_routes(router(x, None, 1), [[1]], [[0.25]])


def test_the_bias_stays_fp32_and_its_counts_exact_in_a_bf16_model():
    layer = MoE(1, 1, 2, 1, router=Router(1, 2, bias_rate=1e-3), balance_weight=0)
    layer.router.selection_bias += 1.001
    layer.bfloat16()
    for counts in ([20_420, 20_540], [20_420, 20_540]):  # 40,840 against a mean of 40,960.
        ids = torch.repeat_interleave(torch.tensor(counts))[:, None]
        layer(torch.ones(len(ids), 1).bfloat16(), routing=ids)
    end_balance_step(layer)
    assert layer.router.selection_bias.dtype == torch.float32
    assert layer.router.selection_bias.tolist() == pytest.approx([1.002, 1.0], abs=1e-6)


def test_a_forgotten_step_warns(monkeypatch):
    monkeypatch.setattr(statistics, "CALLS_WITHOUT_A_STEP", 1)
    with pytest.warns(UserWarning, match="balance_on_step"):
        layer_with("built-in", balance_scope="step")(tokens(2, 0))


def test_several_routers_keep_their_own_bias():
    routers = [Router(DIM, 4, bias_rate=0.1, **F64) for _ in range(2)]
    layer, x = layer_with("built-in", router=routers), tokens(9, 0)
    assert_same(layer(x, router_index=1), layer_with("built-in", router=routers[1])(x), 0)
    end_balance_step(layer)
    assert [bool(router.selection_bias.any()) for router in routers] == [False, True]


def test_a_recorded_choice_is_replayed_with_fresh_weights():
    layer, x = layer_with("built-in"), tokens(8, 0).view(2, 4, DIM)
    with record_routing(layer) as recorded, torch.no_grad():
        y = layer(x)
    (ids,) = recorded[""]
    assert_same(layer(x, routing=ids), y, 0)
    layer.router.weight.data.neg_()
    weights = (x.view(8, DIM) @ layer.router.weight.T).gather(1, ids).softmax(1)
    replayed, given = layer(x, routing=ids), layer(x, routing=Routing(ids, weights))
    assert_same(replayed, given)
    assert_same(*(torch.autograd.grad(y.sum(), layer.router.weight) for y in (replayed, given)))
    assert len(recorded[""]) == 1


class ByTokenId(nn.Module):
    def forward(self, x, mask, top_k, token_ids):
        return Routing((token_ids % 4)[..., None].int(), x.new_ones(*x.shape[:-1], 1))


def test_a_custom_router_gets_the_call_s_arguments():
    layer = layer_with("built-in", router=ByTokenId())
    with pytest.warns(UserWarning, match="gives no probs"):
        layer(tokens(6, 0).view(2, 3, DIM), token_ids=torch.tensor([[0, 4, 8], [1, 3, 7]]))
    assert routing_stats(layer)[""]["counts"].tolist() == [3, 1, 0, 2]


RULES = {
    "cosine": lambda: {"router": CosineRouter(DIM, 4, projection_dim=3, **F64)},
    "deepseek": lambda: {
        "router": Router(
            DIM, 4, scores="sigmoid", choice=GroupLimited(2, 1), scale=2.5, bias_rate=0.05, **F64
        ),
        "balance_scope": "sequence",
    },
    "top-3, z": lambda: {"top_k": 3, "normalize": False, "z_weight": 0.1},
    "gshard": lambda: {"balance_loss": "gshard"},
    "load and importance": lambda: {
        "router": Router(DIM, 4, noise=0.5, **F64).eval(),
        "balance_loss": "load_importance",
    },
    "step": lambda: {"balance_scope": "step"},
    "two routers": lambda: {"router": [Router(DIM, 4, bias_rate=0.05, **F64) for _ in range(2)]},
    "weighted input": lambda: {"weigh_input": True, "shared_hidden_dim": 2, "shared_gate": True},
    "callable": lambda: {"activation": torch.tanh, "output_dim": 3},
}
RANDOM_OR_LOCAL = {
    "noise": lambda: {"router": Router(DIM, 4, noise=1.0, bias_rate=0.05, **F64), "dropout": 0.3},
    "expert choice": lambda: {"router": Router(DIM, 4, choice=ExpertChoice(), **F64)},
    "capacity": lambda: {"capacity_factor": 0.6, "seat_by": "score"},
}


def trained(rank, rule, rows=slice(None), ranks=1, reentrant=None, sharded=False):
    """(weights, losses, statistics) after two steps of two micro-batches."""
    torch.manual_seed(0)
    layer = layer_with("built-in", balance_weight=0.5, **(RULES | RANDOM_OR_LOCAL)[rule]())
    if reentrant is not None:
        forward = layer.forward
        layer.forward = lambda x, **kw: checkpoint(
            lambda x: forward(x, **kw), x, use_reentrant=reentrant
        )
    unused = {"find_unused_parameters": rule == "two routers" and not reentrant}
    model = parallelize(layer, wrapper_options=unused) if sharded else layer
    balance_on_step(model, optimizer := torch.optim.SGD(model.parameters(), 0.3))
    auxes = []
    for index in range(4):
        x = tokens(15, index).view(3, 5, DIM)[rows].requires_grad_()
        loss = ranks * loss_of(model(x, router_index=index // 2 % len(layer.routers())))
        (total := add_aux_loss(model, loss)).backward()
        auxes.append((total - loss).detach())
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
    return full_state_dict(model), auxes, routing_stats(model)


def on_two_ranks(rank, rule, reentrant=None):
    return trained(rank, rule, (slice(2), slice(2, 3))[rank], 2, reentrant, sharded=True)


@pytest.mark.slow_except("deepseek", "step")
@pytest.mark.parametrize("rule", RULES)
def test_two_ranks_equal_one_process(rule):
    assert_same(run_ranks(2, on_two_ranks, rule)[0], trained(0, rule))


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("rule", RULES | RANDOM_OR_LOCAL)
def test_activation_checkpointing_changes_nothing(rule, reentrant):
    assert_same(trained(0, rule, reentrant=reentrant), trained(0, rule))


@pytest.mark.slow_except("step")
@pytest.mark.parametrize("rule", [*RANDOM_OR_LOCAL, "step"])
def test_activation_checkpointing_changes_nothing_on_two_ranks(rule):
    expected = run_ranks(2, on_two_ranks, rule)[0]
    for reentrant in (True, False):
        assert_same(run_ranks(2, on_two_ranks, rule, reentrant)[0], expected)


@pytest.mark.parametrize(("choice", "k"), [(None, 1), (None, 4), (ExpertChoice(), None)])
def test_a_replay_has_the_k_and_capacity_of_the_recorded_call(choice, k):
    layer = layer_with("built-in", router=Router(DIM, 4, choice=choice), capacity_factor=0.8)
    with record_routing(layer) as recorded:
        y = layer(x := tokens(20, 0), top_k=k)
    assert_same(layer(x, routing=recorded[""][0]), y, 0)
    assert_same(layer(x, routing=layer.router(x, None, k or 2)), y, 0)


def test_what_a_router_cannot_do_is_refused():
    with pytest.raises(ValueError, match="has no `ids` argument"):
        layer_with("built-in", router=ByTokenId())(tokens(1, 0), routing=torch.tensor([[0]]))
    with pytest.raises(ValueError, match="no first choices"):
        layer_with("built-in", router=Router(DIM, 4, choice=ExpertChoice()), balance_loss="gshard")


def test_a_bias_that_was_loaded_as_bf16_still_moves():
    router = Router(1, 2, bias_rate=1e-3)
    router.load_state_dict({"selection_bias": torch.ones(2).bfloat16()}, strict=False, assign=True)
    router.update_bias(torch.tensor([1, 2]))
    assert router.selection_bias.tolist() == pytest.approx([1.001, 0.999])
