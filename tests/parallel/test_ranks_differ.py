"""Ranks that build, call or freeze different things get an error, not a hang or a mixture."""

import contextlib
import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.distributed.algorithms import Join
from torch.utils.checkpoint import checkpoint

from moe_integrations import MoE, add_aux_loss, full_state_dict, parallelize, shard_experts
from moe_integrations.routing import GroupLimited, Router
from tests.lightning.modules import Module, loader, trainer_for
from tests.models import DIM, Net, assert_same, layer_with, loss_of, tokens
from tests.parallel.faults import raises
from tests.ranks import run_ranks
from tests.traffic import traffic


class Numbered(MoE):
    def __init__(self, rank, top_k):
        super().__init__(DIM, 4, 4, top_k, backend=("auto", "reference")[rank])
        self.rank = rank


def with_other_options(rank):
    for what, option, values in [
        ("experts.activation", "activation", ("relu", "gelu")),
        ("experts.activation", "activation", (torch.tanh, torch.sin)),
        ("experts.activation.options", "activation", (nn.LeakyReLU(0.1), nn.LeakyReLU(0.2))),
        ("experts.dropout", "dropout", (0.0, 0.1)),
        ("weigh_input", "weigh_input", (False, True)),
        ("router.normalize", "normalize", (False, True)),
        ("balance", "balance_loss", ("switch", "gshard")),
        ("router.choice", "router", [Router(DIM, 4, choice=GroupLimited(2, n)) for n in (1, 2)]),
    ]:
        with raises(f"disagree on {what} of the MoE layer"):
            shard_experts(MoE(DIM, 4, 4, **{option: values[rank]}))
    with raises("disagree on top_k"):
        shard_experts(Numbered(rank, 1 + rank))
    shard_experts(Numbered(rank, 2))


def test_layers_that_were_built_with_different_options():
    run_ranks(2, with_other_options)


def with_other_models(rank):
    for expert_parallel in (2, 1):
        layers, x = [layer_with("built-in", seed=seed) for seed in range(2)], tokens(3, rank)
        for layer in layers:
            shard_experts(layer, expert_parallel)
        with raises(r"\(model\).*the same layers in the same order"):
            layers[rank](x)
        with raises(r"\(deep_copies\): rank 0 had 0; rank 1 had 1"):
            (layers[0], copy.deepcopy(layers[0]))[rank](x)
        if rank == 0:
            copy.deepcopy(layers[1])  # A snapshot that only one rank takes.
        assert_same(copy.deepcopy(layers[1])(x), layer_with("built-in", seed=1)(x))


def test_ranks_that_call_different_models():
    run_ranks(2, with_other_models)


def in_other_orders(rank):
    shard_experts(layer := layer_with("built-in"), chunks=2)
    losses = [loss_of(layer(tokens(5, 0))) for _ in range(2)]
    with raises("rank 0 had backward .*; rank 1 had backward .*same order"):
        losses[rank].backward()
    losses = [loss_of(layer(tokens(5, 0))) for _ in range(2)]
    with raises("same backward passes"):
        sum(losses[rank:]).backward()  # They would start with the same call.
    loss = loss_of(layer(tokens(5, 0))) + loss_of(layer(tokens(4, 0)))
    for _ in range(2):
        with traffic() as sent:
            loss.backward(retain_graph=True)
        assert sent.names.count("gloo:all_to_all") == 1  # One header for the whole pass.
    with raises("rank 0 had backward .*; rank 1 had forward"):
        layer(tokens(5, 0)) if rank else loss.backward()


def test_backward_passes_in_different_orders_or_left_out():
    run_ranks(2, in_other_orders)


def in_threads(rank):
    whole, layer = layer_with("built-in"), layer_with("built-in")
    shard_experts(layer)

    def evaluate(seed):
        with torch.no_grad():
            assert_same(layer(x := tokens(seed % 7, seed + rank)), whole(x))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(evaluate, range(30)))

    def meanwhile(_):
        with ThreadPoolExecutor(1) as pool, raises("Another thread is in a backward pass"):
            pool.submit(evaluate, 1).result()
        refused.set()

    x, refused = tokens(3, rank).requires_grad_(), threading.Event()
    x.register_hook(meanwhile)
    loss_of(layer(x)).backward()
    assert refused.is_set()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(evaluate, 1).result()


def test_threads_take_turns_and_keep_out_of_a_backward_pass():
    run_ranks(2, in_threads)


def sharded_again(rank):
    module, x = Module(), tokens(5, rank)
    exact = module(x)
    shard_experts(module, exchange_dtype="fp8")
    rounded = module(x)
    assert not torch.allclose(rounded, exact)
    shard_experts(module, slice_mode="model")
    assert_same(module(x), rounded)
    shard_experts(module, exchange_dtype=None)
    assert_same(module(x), exact)

    shard_experts(module, exchange_dtype=torch.float8_e4m3fn)
    for options, expected in ({"slice_mode": "data"}, rounded), ({"exchange_dtype": None}, exact):
        trainer_for(2, options).validate(module, loader(((1,), (1,)), rank), verbose=False)
        assert_same(module(x), expected)


def test_sharding_again_changes_the_options_that_are_given_and_no_others():
    run_ranks(2, sharded_again)


def frozen_or_joined(rank):
    for name, options in [
        ("dense.weight", {}),
        ("layers.0.router.weight", {"fsdp": True}),
        ("layers.1.experts.w_in", {"expert_parallel": 1}),
    ]:
        (net := Net()).get_parameter(name).requires_grad_(rank == 0)
        with raises(f"{name}: rank 0 had it trained; rank 1 had it frozen"):
            parallelize(net, **options)

    (net := Net()).layers[0].experts.requires_grad_(rank == 0)  # They are different experts.
    ddp = parallelize(net)
    loss_of(ddp(tokens(3, rank))).backward()
    net.dense.bias.requires_grad_(rank == 0)
    with raises("dense.bias: rank 0 had it trained; rank 1 had it frozen"):
        ddp(tokens(3, rank))

    def train(ddp, steps, context):
        with context:
            for step in range(steps):
                add_aux_loss(ddp, loss_of(ddp(tokens(3, step + rank)))).backward()
        return [parameter.grad for parameter in ddp.parameters()]

    for expert_parallel in (1, 2):
        ddp, plain = (parallelize(Net(), expert_parallel) for _ in range(2))
        assert_same(train(ddp, 2, ddp.join()), train(plain, 2, contextlib.nullcontext()))
        for steps in (rank, 1 + rank):
            with raises("Use moe_integrations.EvenBatches"):
                train(ddp, steps, ddp.join())
    shard_experts(net := Net()).sync_replicas(ddp := nn.parallel.DistributedDataParallel(net))
    with (copied := copy.deepcopy(ddp)).join():
        assert copied._join_config.throw_on_early_termination
    with pytest.warns(UserWarning, match="Use moe_integrations.EvenBatches"):
        train(plain, 1, Join([plain]))


def test_what_would_wait_for_the_timeout():
    run_ranks(2, frozen_or_joined)


class Twice(Net):
    """Without `static_graph`, DDP refuses weights that two reentrant checkpoints use."""

    def forward(self, x):
        x = self.dense(x)
        for layer in (*self.layers, self.layers[0]):
            x = x + checkpoint(layer, x, use_reentrant=True)
        return x


def with_a_static_graph(rank):
    whole, ddp = Twice(), parallelize(Twice(), 1, wrapper_options={"static_graph": True})
    for model, ranks in ((whole, [0, 1]), (ddp, [rank])):
        for step in range(3):
            x = torch.cat([tokens(4, 2 * step + r) for r in ranks])
            model.zero_grad()
            add_aux_loss(model, loss_of(model(x)) / len(ranks)).backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
    assert_same(full_state_dict(ddp), {} if rank else whole.state_dict())


def test_static_graph_reaches_the_replicas():
    run_ranks(2, with_a_static_graph)
