"""Mistakes and failures raise, on every rank, and say who had what."""

import os
import pickle
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from moe_integrations import (
    MoE,
    add_aux_loss,
    full_state_dict,
    init_distributed,
    parallelize,
    shard_experts,
)
from moe_integrations.collectives.groups import from_every_rank
from tests.models import DIM, KINDS, Net, assert_same, layer_with, loss_of, tokens
from tests.parallel.faults import failing_while_serving, raises
from tests.ranks import run_ranks


def built_differently(rank):
    with raises("rank 0 had 4 experts.*rank 1 had 6 experts"):
        shard_experts(MoE(DIM, 4, (4, 6)[rank]))
    with raises(r"rank 0 had .*w_in \[4, 8, 7\].*rank 1 had .*w_in \[4, 10, 7\]"):
        shard_experts(MoE(DIM, 4 + rank, 4))
    with raises("rank 0 had .*float32.*rank 1 had .*bfloat16"):
        shard_experts(MoE(DIM, 4, 4, dtype=(torch.float32, torch.bfloat16)[rank]))
    with raises("disagree on the layout's options"):
        shard_experts(MoE(DIM, 4, 4), 1 + rank)
    with raises("expert_slices is 0"):
        shard_experts(MoE(DIM, 4, 4), 1, rank)
    with raises(r"expert_parallel=2 .* may be \[\(1, 1\), \(1, 2\)\]"):
        shard_experts(MoE(DIM, 4, 3), 2)
    with raises("cannot be sliced"):
        shard_experts(layer_with("stacked"), 1, 2)
    with raises("must lead with the expert dimension"):
        shard_experts(MoE(DIM, None, 4, experts=nn.Linear(DIM, DIM)))
    layer = MoE(DIM, 4, 4)
    assert shard_experts(layer) == shard_experts(layer)
    with raises("is sharded as"):
        shard_experts(layer, 1)


def test_ranks_that_build_different_layers():
    run_ranks(2, built_differently)


def called_differently(rank):
    net, x = Net(), tokens(3, rank)
    shard_experts(net)
    with raises(r"\(layer\): rank 0 had 0; rank 1 had 1"):
        net.layers[rank](x)
    with raises(r"\(top_k\): rank 0 had 1; rank 1 had 2"):
        net.layers[0](x, top_k=1 + rank)
    with raises("rank 0 had off; rank 1 had on"), torch.set_grad_enabled(rank == 1):
        net(x)
    with raises(r"x has shape \[3, 2\]" if rank else r"ranks \[1\] raised"):
        net.layers[0](x[:, :2] if rank else x)
    assert net(x).shape == x.shape  # They are still in step.
    with raises("rank 0 had torch.float64; rank 1 had torch.float32"):
        (net.float() if rank else net)(x.float() if rank else x)

    replicated = Net()
    shard_experts(replicated, 1)
    with raises(r"\(layer\): rank 0 had 0; rank 1 had 1"):
        replicated.layers[rank](x)


def test_ranks_that_make_different_calls():
    run_ranks(2, called_differently)


def test_an_exception_while_serving_ends_all_ranks():
    run_ranks(2, failing_while_serving)


def wrapped(rank):
    x, whole = tokens(5, rank), Net()
    net = Net()
    shard_experts(net)
    assert_same(DistributedDataParallel(net)(x), whole(x))
    with raises("has overwritten this rank's experts"):
        DistributedDataParallel(nn.Sequential(nn.Sequential(net)))(x)

    net = Net()
    layout = shard_experts(net, 2)
    ddp = DistributedDataParallel(net)
    with raises("2 replicas, which DistributedDataParallel does not average"):
        ddp(x)
    layout.sync_replicas(ddp := DistributedDataParallel(net))
    assert_same(ddp(x), whole(x))

    for parts in (lambda net: [net], lambda net: [net.layers[0].experts, net]):
        shard_experts(net := Net())
        for module in parts(net):
            fully_shard(module)
        with raises("FSDP2 has mixed"):
            net(x)


def test_stock_wrappers_keep_the_experts_apart_or_raise():
    run_ranks(4, wrapped)


def not_synchronised(rank):
    layer = layer_with("built-in")
    ddp = parallelize(layer, 1)
    with ddp.no_sync():
        add_aux_loss(ddp, loss_of(ddp(tokens(5, rank)))).backward()
    assert not torch.equal(*from_every_rank(layer.experts.w_in.grad, None))
    add_aux_loss(ddp, loss_of(ddp(tokens(5, rank)))).backward()
    assert torch.equal(*from_every_rank(layer.experts.w_in.grad, None))


def test_replicas_respect_no_sync():
    run_ranks(2, not_synchronised)


def loaded(rank, kind):
    layer, other, x = layer_with(kind), layer_with(kind, seed=1), tokens(5, rank)
    shard_experts(layer)
    layer.load_state_dict(other.state_dict())
    assert_same(layer(x), other(x))
    assert_same(full_state_dict(layer), {} if rank else other.state_dict(), 0)

    shards = from_every_rank(dict(layer.state_dict()), None)
    layer.load_state_dict(shards[rank])
    with raises("were saved as the shard"):
        layer.load_state_dict(shards[1 - rank])
    with raises("were saved as the shard"):
        other.load_state_dict(shards[0])
    with raises("must have the full shape"):
        layer.load_state_dict({k: v for k, v in shards[rank].items() if k != "expert_shard"})
    with raises(f"rank {1 - rank}'s, not that of rank {rank}"):
        from_every_rank(layer, None)[1 - rank](x)
    return pickle.dumps(layer)


@pytest.mark.parametrize("kind", KINDS)
def test_a_shard_takes_full_tensors_and_refuses_another_s(kind):
    shard = pickle.loads(run_ranks(2, loaded, kind)[0])
    with raises("not that of a lone process"):
        shard(tokens(2, 0))


def dying(rank, how):
    dist.destroy_process_group()
    init_distributed(timeout_minutes=0.1)
    ddp = parallelize(Net())
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL) if how == "killed" else time.sleep(9)
        return None
    with pytest.raises(RuntimeError):
        ddp(tokens(3, rank))
    return "raised"


@pytest.mark.slow
@pytest.mark.parametrize("how", ["killed", "stuck"])
def test_the_others_fail_within_the_timeout_when_a_rank_is_lost(how):
    assert run_ranks(3, dying, how, may_die=[1], seconds=25)[::2] == ["raised", "raised"]


def test_there_must_be_a_process_group():
    with raises("no process group"):
        parallelize(Net())
