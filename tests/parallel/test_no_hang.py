"""Ranks with nothing to do, or nothing to differentiate, stay in step and get the right answer."""

import copy
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

from moe_integrations import (
    MoE,
    Routing,
    add_aux_loss,
    clip_grad_norm_,
    full_state_dict,
    parallelize,
    routing_stats,
    shard_experts,
    skip_weight_checks,
)
from tests.models import DIM, KINDS, Net, assert_same, layer_with, loss_of, tokens
from tests.oracle import assert_near
from tests.ranks import run_ranks
from tests.traffic import through_gloo, traffic


def gradients_as_weights(model):
    """The one-process gradients, by way of `full_state_dict`."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_() if parameter.grad is None else parameter.copy_(parameter.grad)
    return full_state_dict(model)


def all_to_expert_0(x):
    return Routing(torch.zeros(len(x), 1, dtype=torch.int64), torch.ones(len(x), 1))


def starved(rank, kind, frozen):
    whole = layer_with(kind, balance_weight=0).requires_grad_(not frozen)
    layer = copy.deepcopy(whole)
    shard_experts(layer)
    xs = [tokens(5, 0), tokens(3, 1).requires_grad_()]  # Rank 0's input needs no gradient.
    loss_of(layer(xs[rank], routing=all_to_expert_0(xs[rank]))).backward()
    x = torch.cat(xs).detach().requires_grad_()
    (loss_of(whole(x, routing=all_to_expert_0(x))) / 2).backward()
    if rank == 1:
        assert_same(xs[1].grad / 2, x.grad[5:])
        held = [p for p in layer.experts.parameters() if p.numel()]
        assert all(p.grad is None if frozen else not p.grad.any() for p in held)
    expected, actual = gradients_as_weights(whole), gradients_as_weights(layer)
    assert_same(actual, expected)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_rank_whose_experts_get_no_token(kind, frozen):
    run_ranks(2, starved, kind, frozen)


def unequal(rank, capacity_factor):
    whole = layer_with("built-in", capacity_factor=capacity_factor)
    layer, x = copy.deepcopy(whole), tokens([7, 64, 1, 0][rank], rank)
    shard_experts(layer)
    y = layer(x)
    add_aux_loss(layer, loss_of(y)).backward()
    assert_same(y, whole(x))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_same(layer.eval()(x.clone()), whole(x))


@pytest.mark.parametrize("capacity_factor", [0, 0.7])
def test_7_64_1_and_0_tokens(capacity_factor):
    run_ranks(4, unequal, capacity_factor)


def on_backend(rank, backend, autocast):
    torch.manual_seed(0)
    exact = MoE(DIM, 9, 4, bias=True, dtype=torch.float64)
    layer = MoE(DIM, 9, 4, bias=True, backend=backend)
    layer.load_state_dict(exact.state_dict())
    ddp, x = parallelize(layer), tokens(30, 0).float().double().requires_grad_()
    own = x.detach().float().chunk(2)[rank].requires_grad_()
    with torch.autocast("cpu", enabled=autocast):
        y = ddp(own)
    add_aux_loss(ddp, loss_of(y.float())).backward()
    add_aux_loss(exact, loss_of(exact(x)) / 2).backward()
    tolerance = 2**-5 if autocast else 1e-5
    assert_near(own.grad / 2, x.grad.chunk(2)[rank], tolerance)
    assert_near(layer.router.weight.grad, exact.router.weight.grad, tolerance)
    assert_near(layer.experts.w_in.grad, exact.experts.w_in.grad.chunk(2)[rank], tolerance)


@pytest.mark.slow_except("reference-False")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("backend", ["reference", "auto"])
def test_router_and_input_gradients_on_each_backend(backend, autocast):
    run_ranks(2, on_backend, backend, autocast)


def clipped(rank):
    layer = MoE(1, 1, 2, activation="relu", dtype=torch.float64)
    shard_experts(layer)
    for squares, norm_type, expected in [
        ((20, 100), 2, math.sqrt(120)),
        ((20, 100), math.inf, 10),
        ((20, None), 2, math.sqrt(20)),
        ((20, math.nan), math.inf, math.nan),
    ]:
        grad = (
            None
            if squares[rank] is None
            else torch.full_like(layer.experts.w_in, squares[rank] ** 0.5)
        )
        layer.experts.w_in.grad = grad
        norm = clip_grad_norm_(layer, 1.0, norm_type).item()
        assert norm == pytest.approx(expected, nan_ok=True)
        if rank == 0:
            assert grad.item() == pytest.approx(math.sqrt(20) / expected, nan_ok=True)


def test_the_clipping_norm_holds_every_rank_s_experts():
    run_ranks(2, clipped)


def trained(rank, kind, options):
    whole, layer = layer_with(kind), layer_with(kind, seed=rank)
    ddp, xs = parallelize(layer, **options), [tokens(n, n) for n in (6, 0, 1, 9)]
    for model, x, share in ((ddp, xs[rank], 1), (whole, torch.cat(xs), 1 / 4)):
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for _ in range(2):
            add_aux_loss(model, share * loss_of(model(x))).backward()
            clip_grad_norm_(model, 0.05)
            optimizer.step()
            optimizer.zero_grad()
    assert_same(full_state_dict(ddp), {} if rank else whole.state_dict())


@pytest.mark.slow_except("stacked-{'expert_parallel': 2}")
@pytest.mark.parametrize(
    "options", [{}, {"expert_parallel": 2}, {"expert_parallel": 2, "fsdp": True}], ids=str
)
@pytest.mark.parametrize("kind", ["stacked", "listed"])
def test_custom_experts_shard_and_clip(kind, options):
    run_ranks(4, trained, kind, options)


def started(rank):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Sequential(nn.Sequential(MoE(DIM, 5, 4))))
    parallelize(net)
    return net[0][0][0].experts.w_in.detach(), net[0][0][0].router.weight.detach()


@pytest.mark.slow_except("1")
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_experts_start_distinct_and_as_in_one_process(ranks):
    layer, results = MoE(DIM, 5, 4), run_ranks(ranks, started)
    experts = torch.cat([w_in for w_in, _ in results])
    assert torch.equal(experts, layer.experts.w_in)
    assert len(experts.unique(dim=0)) == 4
    assert all(torch.equal(router, layer.router.weight) for _, router in results)


def from_meta(rank):
    net = Net(device="meta", experts=4)
    layer, whole = net.layers[0], layer_with("built-in", seed=5, shared_hidden_dim=3)
    shard_experts(layer, 2, 2)
    assert layer.experts.w_in.shape == (2, 24, DIM)
    torch.manual_seed(5)
    layer.to_empty(device="cpu").reset_parameters()
    assert_same(full_state_dict(layer), {} if rank else whole.state_dict(), 0)


def test_reset_parameters_from_the_meta_device():
    run_ranks(4, from_meta)


def counted(rank):
    layer, rows, real = layer_with("built-in", 8, top_k=6), [], dist.isend
    y = layer(tokens(3, 0))  # Its graph outlives the sharding.
    shard_experts(layer)

    def spy(sent, *arguments, **options):
        rows.append(len(sent))
        return real(sent, *arguments, **options)

    dist.isend = spy
    add_aux_loss(layer, torch.zeros(()))
    with through_gloo():
        add_aux_loss(layer, loss_of(layer(tokens(10, rank)))).backward()
    assert y.grad_fn is not None
    return rows[0]


def test_a_token_travels_once_to_each_rank():
    assert run_ranks(2, counted) == [10, 10]  # Not once for each of its experts there.


def collectives(rank):
    shard_experts(net := Net())
    skip_weight_checks(net)
    with traffic() as sent:
        add_aux_loss(net, loss_of(net(tokens(9, rank)))).backward()
    return sent.calls


def test_a_layer_takes_five_collectives_and_a_backward_pass_one():
    assert run_ranks(2, collectives) == [2 * 5 + 1] * 2


def copied(rank):
    layer, x = layer_with("built-in"), tokens(5, rank)
    shard_experts(layer)
    y = layer(x)
    if rank == 0:  # None of these is a collective.
        assert routing_stats(layer)[""]["counts"].sum() == 2 * 5 * 2
        layer.state_dict()
    assert_same(copy.deepcopy(layer)(x), y, 0)
    assert_same(pickle.loads(pickle.dumps(layer))(x), y, 0)


def test_a_sharded_layer_is_copied_and_read_without_collectives():
    run_ranks(2, copied)
