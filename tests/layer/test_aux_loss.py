"""The auxiliary loss reaches the router once, at the right scale, and leaves nothing behind."""

import gc
import warnings
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from moe_integrations import MoE, add_aux_loss, parallelize, routing_stats
from tests.models import Net, assert_same, layer_with, oracle_net, tokens
from tests.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("error")


def expected(x):
    """The auxiliary loss of a `Net`, and the gradients of it alone."""
    state = dict(Net().named_parameters())
    aux = oracle_net(state, x)[1]
    names = ["dense.weight", "layers.0.router.weight", "layers.1.router.weight"]
    return aux.detach(), dict(
        zip(names, torch.autograd.grad(aux, [state[n] for n in names]), strict=True)
    )


def assert_gradients(net, grads, scale=1.0):
    for name, grad in grads.items():
        assert grad.any()
        assert_same(net.get_parameter(name).grad, scale * grad)


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_counts_once_under_each_kind_of_checkpointing(reentrant):
    net, plain, x = Net(reentrant=reentrant), Net(), tokens(11, 0)
    aux, grads = expected(x)
    plain(x)
    for _ in range(2):  # The second step would show what the recomputation left behind.
        net.zero_grad()
        loss = add_aux_loss(net, 0 * net(x).sum(), scale=3.0)
        loss.backward()
        assert_same(loss, 3 * aux)
        assert_gradients(net, grads, 3)
        assert_same(routing_stats(net), routing_stats(plain))


def accumulated(rank, micro_batches):
    net, x = Net(), tokens(11, 0)
    model, scaler = parallelize(net), torch.amp.GradScaler("cpu", init_scale=256)
    for _ in range(micro_batches):
        scaler.scale(add_aux_loss(model, 0 * model(x).sum()) / micro_batches).backward()
    scaler.unscale_(torch.optim.SGD(net.parameters()))
    assert_gradients(net, expected(x)[1])


@pytest.mark.parametrize(("ranks", "micro_batches"), [(1, 1), (1, 4), (2, 1), (2, 4)])
def test_accumulation_world_size_and_loss_scale_change_nothing(ranks, micro_batches):
    run_ranks(ranks, accumulated, micro_batches)


def test_adds_each_call_made_with_gradients_once():
    net, a, b = Net(), tokens(5, 0), tokens(8, 1)
    y = net(a).sum() + net(b).sum()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            net(a)
    loss = add_aux_loss(net, 0 * y)
    assert add_aux_loss(net, loss) is loss
    loss /= 2
    loss.backward()
    (aux_a, grads_a), (aux_b, grads_b) = expected(a), expected(b)
    assert_same(2 * loss, aux_a + aux_b)
    assert_gradients(net, {name: grads_a[name] + grads_b[name] for name in grads_a}, 0.5)


def test_forward_passes_may_run_ahead_of_their_backward_passes():
    net, a, b = Net(), tokens(5, 0), tokens(8, 1)
    losses = [add_aux_loss(net, 0 * net(x).sum()) for x in (a, b)]
    (2 * losses[0]).backward()
    (5 * losses[1]).backward()
    grads_a, grads_b = expected(a)[1], expected(b)[1]
    assert_gradients(net, {name: 2 * grads_a[name] + 5 * grads_b[name] for name in grads_a})


def test_validation_through_a_reentrant_checkpoint_is_not_added_to_training():
    net, x = Net(reentrant=True), tokens(5, 0)
    with torch.no_grad(), pytest.warns(UserWarning, match="None of the inputs"):
        net.eval()(x)
    assert_same(add_aux_loss(net, 0 * net.train()(x).sum()), expected(x)[0])
    assert_same(add_aux_loss(net, 0 * net.eval()(x).sum()), expected(x)[0])


def test_a_backward_pass_without_it_warns_once():
    net = Net()
    add_aux_loss(net, net(tokens(5, 0)).sum()).backward()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            net.zero_grad()
            (0 * net(tokens(5, 0)).sum()).backward()
    assert ["add_aux_loss" in str(warning.message) for warning in caught] == [True]
    assert not net.layers[0].router.weight.grad.any()
    Net(balance_weight=0, z_weight=0)(tokens(5, 0)).sum().backward()


def test_a_call_that_backward_cannot_reach_warns():
    net = Net()
    net(tokens(5, 0))
    with pytest.warns(UserWarning, match="missed a call"):
        add_aux_loss(net, torch.zeros(())).backward()


@pytest.mark.slow
def test_a_thousand_unread_calls_hold_no_graph_and_no_memory():
    def live_tensors():
        gc.collect()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    layer, x = layer_with("built-in"), tokens(3, 0).requires_grad_() * 1
    checkpoint(layer, x, use_reentrant=False)
    reference = weakref.ref(x)
    del x
    before = live_tensors()
    assert reference() is None
    for _ in range(1000):
        layer(tokens(3, 0))
    assert live_tensors() <= before


@pytest.mark.parametrize("k", [1, 2, 8])
def test_the_balance_loss_is_1_when_balanced_and_punishes_each_collapsed_layer(k):
    layers = torch.nn.ModuleList(MoE(16, 2, 16, k, balance_weight=1.0).double() for _ in range(2))
    for layer in layers:
        layer.router.weight.data = 100 * torch.eye(16, dtype=torch.float64)
    first_k = (torch.arange(16) < k).double()
    layers[0](torch.stack([first_k.roll(shift) for shift in range(16)]))
    assert add_aux_loss(layers, torch.zeros(())).item() == pytest.approx(1)

    # Pooled, these two would look spread out. Each has k experts with f = P = 1 / k.
    layers[0](first_k.expand(5, 16))
    layers[1](first_k.flip(0).expand(5, 16))
    assert add_aux_loss(layers, torch.zeros(())).item() == pytest.approx(2 * 16 / k)


def test_routing_stats_by_hand():
    layer = MoE(2, 2, 2, 1, capacity_factor=1.0, z_weight=1.0).double()
    assert routing_stats(layer) == {}
    layer.router.weight.data = torch.eye(2).double()
    layer(torch.tensor([[3.0, 1], [3, 1], [3, 1], [2, 6]]).double().log())
    stats, log = routing_stats(torch.nn.ModuleDict({"moe": layer}))["moe"], torch.tensor(2.0).log()
    assert (stats["tokens"], stats["counts"].tolist(), stats["drops"]) == (4, [3, 1], 1)
    assert stats["entropy"].item() == pytest.approx(0.5623351)  # Of (3/4, 1/4).
    assert stats["losses"]["balance"].item() == pytest.approx(2 * (3 / 4 * 5 / 8 + 1 / 4 * 3 / 8))
    assert stats["losses"]["z"].item() == pytest.approx((3 * (2 * log) ** 2 + (3 * log) ** 2) / 4)
    assert not stats["losses"]["z"].requires_grad
