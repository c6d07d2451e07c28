"""Experts move in mid-training, and the weights stay those of one process."""

import copy
import gc
import os
import signal
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.optim.swa_utils import AveragedModel

from moe_integrations import (
    MoE,
    Routing,
    add_aux_loss,
    expert_ranks,
    full_state_dict,
    parallelize,
    rebalance_experts,
    shard_experts,
)
from moe_integrations.checkpoint import load_checkpoint, save_checkpoint
from moe_integrations.collectives import all_to_all
from moe_integrations.optim import OneBitAdam, OneBitLamb, ZeroOneAdam, ZeroRedundancyOptimizer
from moe_integrations.parallel import moves
from moe_integrations.parallel.state import full_optimizer_state
from moe_integrations.routing import GroupLimited, Router
from tests import models
from tests.models import DIM, Net, assert_same, batch, layer_with, loss_of, tokens
from tests.parallel.layouts import layout, skewed_loads
from tests.ranks import here, run_ranks

STEPS, ADAM = 4, {"lr": 0.05, "eps": 1e-3}  # With this eps, Adam still shows a gradient's scale.


def trained_by_the_oracle(ranks):
    state = {name: nn.Parameter(t) for name, t in Net().state_dict().items()}
    optimizer = torch.optim.Adam(state.values(), **ADAM)
    for step in range(STEPS):
        y, aux = models.oracle_net(state, torch.cat([batch(rank, step) for rank in range(ranks)]))
        (loss_of(y) / ranks + aux).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: t.detach() for name, t in state.items()}


def train(model, optimizer, rank, steps, move=True):
    for step in steps:
        add_aux_loss(model, loss_of(model(batch(rank, step)))).backward()
        optimizer.step()
        optimizer.zero_grad()
        if move:
            report = rebalance_experts(model, optimizer, loads=skewed_loads(model, step))
            assert all(one.experts_moved and one.after < one.before for one in report.values())


def train_save_resume(rank, ranks, options, folder):
    options = dict(options)
    same_tokens, zero = options.pop("tensor_parallel", 1), options.pop("zero", False)
    if same_tokens > 1:
        shape, names = (ranks // same_tokens, same_tokens), ("dp", "tp")
        options |= {"mesh": init_device_mesh(here().type, shape, mesh_dim_names=names)}
        options |= {"tensor_parallel": "tp"}
    for seed, steps in enumerate([range(2), range(2, STEPS)]):
        model = parallelize(Net(seed), **options)
        optimizer = torch.optim.Adam(model.parameters(), **ADAM)
        if zero:
            optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, model, **ADAM)
        if seed:
            load_checkpoint(folder, model, optimizer)
        train(model, optimizer, rank // same_tokens, steps)
        save_checkpoint(folder, model, optimizer)
    return full_state_dict(model)


LAYOUTS = [
    layout(2, 2),
    layout(4, 2, fsdp=True),
    layout(3, 3, chunks=2),
    layout(4, 2),
    layout(4, 2, zero=True),
    layout(4, 2, 2, slice_mode="model"),
    layout(4, 2, 2, slice_mode="data"),
    layout(4, 4, tensor_parallel=2),
    layout(6, 2, fsdp=True),
    layout(8, 8, two_level=True, ranks_per_node=4),
    layout(8, 2, 2),
]


@pytest.mark.slow_except(*(name for *_, name in LAYOUTS[:2]))
@pytest.mark.parametrize(("ranks", "options"), [pytest.param(*c[:2], id=c[2]) for c in LAYOUTS])
def test_adam_equals_one_process_also_across_a_checkpoint(ranks, options, tmp_path):
    state, *_ = run_ranks(ranks, train_save_resume, ranks, options, tmp_path / "saved")
    expected = trained_by_the_oracle(ranks // options.get("tensor_parallel", 1))
    assert_same(state, expected)
    load_checkpoint(tmp_path / "saved", net := Net(9))
    assert_same(net.state_dict(), expected)


def to_experts(layer, *ids):
    chosen = torch.tensor(ids, device=here())[:, None]
    return layer(tokens(len(ids), 0), routing=Routing(chosen, torch.ones_like(chosen).double()))


def counted(rank, kind):
    whole, layer = (layer_with(kind, balance_weight=0) for _ in range(2))
    assert expert_ranks(layer)[""].tolist() == [0] * 4
    assert rebalance_experts(layer) == {"": (1, 1, 0, 0)}
    shard_experts(layer)
    assert expert_ranks(layer)[""].tolist() == [0, 0, 1, 1]
    for model in (whole, layer):
        loss_of(to_experts(model, 0, 0, 0, 1, 1, 1, 2, 3)).backward()
    bytes_an_expert = 2 * sum(p[0].nbytes for p in layer.experts.parameters())  # With gradients.
    assert rebalance_experts(layer) == {"": (1.5, 1, 2, 2 * bytes_an_expert)}
    assert expert_ranks(layer)[""].tolist() == [1, 0, 0, 1]
    assert rebalance_experts(layer) == {"": (1, 1, 0, 0)}  # The counts start anew.
    for model in (whole, layer):
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert_same(full_state_dict(layer), {} if rank else whole.state_dict())
    with torch.inference_mode():
        assert_same(to_experts(layer, 0, 3, 3, 0), to_experts(whole, 0, 3, 3, 0))
    assert rebalance_experts(layer)[""][:2] == (2, 1)


@pytest.mark.parametrize("kind", ["built-in", "stacked"])
def test_it_counts_the_load_and_moves_gradients_too(kind):
    run_ranks(2, counted, kind)


def with_averages(rank):
    """One average is a copy of the sharded model, and one was sharded on its own."""
    whole, layer, teacher, other = (layer_with("built-in", 8) for _ in range(4))
    for model in (layer, teacher, other):
        shard_experts(model)
    averages = AveragedModel(whole), AveragedModel(layer)
    snapshot = None if rank else copy.deepcopy(teacher)
    optimizers = [torch.optim.SGD(m.parameters(), 0.1) for m in (whole, layer, other)]
    for step in range(3):
        for model, average, optimizer in zip((whole, layer), averages, optimizers, strict=False):
            add_aux_loss(model, loss_of(model(tokens(9, step)))).backward()
            optimizer.step()
            optimizer.zero_grad()
            average.update_parameters(model)
        assert rebalance_experts(layer, loads=skewed_loads(layer, step))[""].experts_moved
    assert_same(full_state_dict(averages[1]), {} if rank else averages[0].state_dict())
    assert torch.equal(expert_ranks(teacher)[""], expert_ranks(layer)[""])
    for unmoved in filter(None, (other, snapshot)):
        assert expert_ranks(unmoved)[""].tolist() == [0] * 4 + [1] * 4


def test_weight_averages_move_with_their_model():
    run_ranks(2, with_averages)


def averages_of_other_kinds(rank):
    """One is part of the model, one shares its memory, and FSDP2 has left one gathered."""
    for average in (AveragedModel, copy.deepcopy):
        net = Net()
        both = nn.ModuleDict({"net": net, "average": average(net)})
        shard_experts(both, 2)
        add_aux_loss(net, loss_of(net(tokens(5, rank)))).backward()
        loads = {f"net.{name}": load for name, load in skewed_loads(net, 0).items()}
        assert rebalance_experts(both, loads=loads)["net.layers.0"].experts_moved
        assert_same(list(both.average.parameters()), list(net.parameters()), 0)
    del both, net

    x, net, teacher = tokens(5, rank), Net(), Net(1)
    shard_experts(net, 2)
    (reference := copy.deepcopy(net)).load_state_dict(net.state_dict(), assign=True)
    shard_experts(teacher, 2).fully_shard_experts(teacher, reshard_after_forward=False)
    with torch.no_grad():
        before = [model(x) for model in (net, reference, teacher)]
        assert rebalance_experts(net, loads=skewed_loads(net, 0))["layers.0"].experts_moved
        assert_same([model(x) for model in (net, reference, teacher)], before)
    assert_same(expert_ranks(teacher), expert_ranks(net))
    assert_same(full_state_dict(teacher), {} if rank else Net(1).state_dict())


def test_so_do_averages_of_other_kinds():
    run_ranks(4, averages_of_other_kinds)


def one_bit(rank, kind, options):
    def trained(move):
        model = parallelize(Net(), 2)
        optimizer = kind(model.parameters(), model=model, **ADAM, **options)
        train(model, optimizer, rank, range(4), move=False)
        if move:
            assert rebalance_experts(model, optimizer, loads=skewed_loads(model, 0))
        state = full_optimizer_state(model, optimizer).get("state", {})
        errors = {}  # The worker's and the server's may trade, but their total may not change.
        for index, entries in state.items():
            for key in [key for key in entries if "_error@" in key]:
                share = 1 if key.startswith("server") else 1 / int(key.partition("/")[2])
                errors[index] = errors.get(index, 0) + share * entries.pop(key)
        saved = full_state_dict(model), state, errors
        train(model, optimizer, rank, range(4, 6), move=False)
        return saved

    moved, unmoved = trained(True), trained(False)
    assert_same(moved, unmoved, 1e-7)
    assert rank or any(error.any() for error in moved[2].values())


@pytest.mark.slow_except("OneBitAdam-options0")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (OneBitAdam, {"freeze_step": 2}),
        (OneBitLamb, {"freeze_step": 2}),
        (ZeroOneAdam, {"var_freeze_step": 1, "local_step_scaler": 1}),
    ],
)
def test_the_1_bit_optimizers_keep_their_state_and_error_feedback(kind, options):
    run_ranks(4, one_bit, kind, options)


def grouped(rank):
    layer = MoE(DIM, 4, 16, router=Router(DIM, 16, choice=GroupLimited(8, 2)))
    shard_experts(layer)
    assert rebalance_experts(layer, loads=skewed_loads(layer, 0))[""].experts_moved
    first, second = expert_ranks(layer)[""].view(8, 2).T
    assert torch.equal(first, second)


def test_a_group_of_group_limited_routing_stays_together():
    run_ranks(2, grouped)


def refused(rank):
    def unchanged_by(model, message, *optimizers, error=ValueError, **options):
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(error, match=message):
            rebalance_experts(model, optimizers, **{"loads": skewed_loads(model, 0)} | options)
        assert_same(model.state_dict(), before, 0)

    def stepped(model, kind):
        add_aux_loss(model, loss_of(model(tokens(5, rank)))).backward()
        (optimizer := kind(model.parameters())).step()
        return optimizer

    shard_experts(layer := layer_with("built-in", 8))
    unchanged_by(layer, "the model's MoE layers are", loads={"moe": [1] * 8})
    for load in ([1] * 7, [-1] * 8, [torch.nan] * 8):
        unchanged_by(layer, "must be 8 finite numbers", loads={"": load})
    unchanged_by(layer, "disagree on loads", loads={"": [rank] * 8})
    unchanged_by(layer, "must hold optimizers", "adam", error=TypeError)
    masters = [p.detach().clone() for p in layer.parameters()]
    unchanged_by(layer, "is not in model", torch.optim.SGD(masters))
    left_out = torch.optim.SGD(masters)
    unchanged_by(layer, "is not in model")
    del left_out
    (sharing := copy.deepcopy(layer)).load_state_dict(layer.state_dict(), assign=True)
    its_own = torch.optim.SGD(sharing.parameters())
    unchanged_by(layer, "belongs to several layers")
    del sharing, its_own

    adam = stepped(layer, torch.optim.Adam)
    gc.freeze()
    unchanged_by(layer, "Adam, has state for these experts")
    (loaded := torch.optim.Adam(layer.parameters())).load_state_dict(
        copy.deepcopy(adam.state_dict())
    )
    unchanged_by(layer, "Adam, has state for these experts", adam)
    if rank:
        del loaded.state[layer.experts.w_in]
    unchanged_by(layer, "disagree on 'exp_avg' of", adam, loaded)

    shard_experts(layer := layer_with("built-in", 8))
    unchanged_by(layer, "only an element-wise", stepped(layer, torch.optim.Adafactor))
    shard_experts(layer := layer_with("listed", 8))
    unchanged_by(layer, "are an nn.ModuleList")
    tied = nn.ModuleList(layer_with("built-in", 8) for _ in range(2))
    tied[1].experts = tied[0].experts
    shard_experts(tied)
    unchanged_by(tied, "belongs to several layers")


def test_what_cannot_move_is_refused_before_anything_has():
    run_ranks(2, refused)


def killed(rank, during, folder):
    model = parallelize(Net())
    optimizer = torch.optim.Adam(model.parameters(), **ADAM)
    train(model, optimizer, rank, range(STEPS))
    save_checkpoint(folder, model, optimizer)
    owner, name = {"move": (moves, "all_to_all"), "exchange": (all_to_all, "start_duplex")}[during]
    real, calls = getattr(owner, name), []

    def dying(*arguments, **options):
        calls.append(None)
        if rank and len(calls) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments, **options)

    with mock.patch.object(owner, name, dying), pytest.raises(RuntimeError, match="onnection"):
        train(model, optimizer, 2 * rank, [0])
    return "raised"


@pytest.mark.parametrize("during", ["exchange", "move"])
def test_a_killed_rank_ends_the_others_and_the_checkpoint_is_whole(during, tmp_path):
    assert run_ranks(2, killed, during, tmp_path / "saved", may_die=[1]) == ["raised", "exit -9"]
    load_checkpoint(tmp_path / "saved", net := Net(9))
    assert_same(net.state_dict(), trained_by_the_oracle(2))
