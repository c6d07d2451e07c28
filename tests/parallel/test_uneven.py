"""Ranks with different numbers of batches, and of generated tokens."""

import copy

import pytest
import torch
from torch import nn

from moe_integrations import (
    EvenBatches,
    add_aux_loss,
    clip_grad_norm_,
    full_state_dict,
    parallelize,
    serve_experts,
)
from moe_integrations.collectives.groups import from_every_rank
from tests.models import DIM, LR, MAX_NORM, Net, assert_same, generated, oracle_net, tokens
from tests.ranks import here, run_ranks

LAYOUTS = [
    {},
    {"expert_parallel": 1},
    {"expert_parallel": 1, "expert_slices": 3, "chunks": 2},
    {"fsdp": True},
    {"expert_parallel": 1, "fsdp": True},
]


def train(rank, sizes, options):
    model, fillers = parallelize(Net(rank), **options), []
    optimizer = torch.optim.SGD(model.parameters(), LR)
    batches = EvenBatches([{"x": tokens(n, n)} for n in sizes[rank]], model)
    for _ in range(2):
        for batch, weight in batches:
            add_aux_loss(model, weight * model(batch["x"]).square().mean()).backward()
            clip_grad_norm_(model, MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()
            fillers.append(batches.is_filler)
    return full_state_dict(model), sum(fillers)


@pytest.mark.slow_except(
    "sizes0-{}", "sizes1-{'expert_parallel': 1, 'expert_slices': 3, 'chunks': 2}"
)
@pytest.mark.parametrize("options", LAYOUTS, ids=str)
@pytest.mark.parametrize("sizes", [[[4, 5, 6, 7, 1], [8, 2], []], [[], [8, 2], [4, 5, 6, 7, 1]]])
def test_5_2_and_0_batches_train_as_one_process(sizes, options):
    state = {name: nn.Parameter(t) for name, t in Net().state_dict().items()}
    optimizer = torch.optim.SGD(state.values(), LR)
    for step in 2 * list(range(5)):
        y, aux = oracle_net(
            state, torch.cat([tokens(n[step], n[step]) for n in sizes if step < len(n)])
        )
        (y.square().mean() + aux).backward()
        nn.utils.clip_grad_norm_(state.values(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
    results = run_ranks(3, train, sizes, options)
    assert_same(results[0][0], {name: t.detach() for name, t in state.items()})
    assert [fillers for _, fillers in results] == [2 * (5 - len(n)) for n in sizes]


def in_filler(rank):
    net = nn.Sequential(nn.BatchNorm1d(DIM).double(), Net())
    ddp = parallelize(net, wrapper_options={"broadcast_buffers": False})
    for x, weight in EvenBatches([tokens(4, 0)] * (1 - rank), ddp, count=lambda _: 3):
        scale = torch.inf if rank else 1.0  # Whatever a filler's loss is, it does no harm.
        add_aux_loss(ddp, weight * scale * ddp(x).mean()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in net.parameters())
    return weight, net[0].num_batches_tracked.item()


def test_a_filler_changes_no_buffer_and_poisons_no_gradient():
    assert run_ranks(2, in_filler) == [(2.0, 1), (0.0, 0)]


def generate(rank, options):
    net = Net(rank)
    net.register_buffer("which_ddp_would_broadcast", torch.zeros(1, device=here()))
    model = parallelize(net, **options).eval()
    with serve_experts(model) as wait_for_all:
        x = generated(model, (3, 20, 0)[rank], rank)
        wait_for_all()
        assert from_every_rank(len(x), None) == [4, 21, 1]
        if rank == 1:
            net.layers[1](x)  # Not even the same layers.
    add_aux_loss(model, model.train()(x).sum()).backward()
    return x


@pytest.mark.slow_except("{}")
@pytest.mark.parametrize("options", LAYOUTS, ids=str)
def test_ranks_generate_3_20_and_0_tokens(options):
    state = Net().state_dict()
    for rank, x in enumerate(run_ranks(3, generate, options)):
        assert_same(x, generated(lambda x: oracle_net(state, x)[0], (3, 20, 0)[rank], rank))


def test_both_work_without_a_process_group():
    net, x = Net(), tokens(3, 0)
    assert [weight for _, weight in EvenBatches([x, x[:1]], net)] == [1, 1]
    with serve_experts(net):
        assert not net(x).requires_grad


def two_models(rank):
    wholes, x = (Net(0), Net(1)), tokens(3, rank)
    first, second = (parallelize(copy.deepcopy(whole)) for whole in wholes)
    with serve_experts(first), serve_experts(second):
        for _ in range(1 + 2 * rank):
            assert_same((first, second)[rank](x), wholes[rank](x))

    def with_one_unserved():
        with serve_experts(first):
            if rank == 0:
                second(x)

    with pytest.raises(ValueError, match=r"inside_serve_experts\): rank 0 had 0; rank 1 had 1"):
        with_one_unserved()


def test_two_models_are_served_at_once_and_never_mixed_up():
    run_ranks(2, two_models)
