"""The optimizers with experts, DDP and overflows, and what they refuse."""

import contextlib
import gc
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from moe_integrations import (
    add_aux_loss,
    clip_grad_norm_,
    full_state_dict,
    parallelize,
    shard_experts,
)
from moe_integrations.optim import OneBitAdam, OneBitLamb, ZeroOneAdam
from tests.models import Net, assert_same, batch, layer_with, loss_of, tokens
from tests.optim.cases import SCHEDULES, STEPS, assert_identical, build, copies_agree, train
from tests.ranks import run_ranks
from tests.traffic import traffic


def warmed_up(model, optimizer, ranks, clip):
    for step in range(3):
        optimizer.zero_grad()
        y = model(torch.cat([batch(rank, step) for rank in ranks]))
        add_aux_loss(model, loss_of(y) / len(ranks)).backward()
        if clip:
            clip_grad_norm_(model, clip)
        optimizer.step()
    return full_state_dict(model)


def warm_ups(rank):
    results = []
    for kind in (OneBitAdam, OneBitLamb):
        ddp, bare = parallelize(Net(rank, 4), 2), Net(0, 4)
        early = build(kind, bare.parameters(), bare, max_grad_norm=0.5)  # Before the sharding.
        shard_experts(bare, 2, 2)
        results.append(warmed_up(ddp, build(kind, ddp.parameters(), ddp), [rank], 0.5))
        results.append(warmed_up(bare, early, [rank], None))
    return results


def test_in_any_layout_the_warm_up_is_that_of_one_process():
    a, b = Net(0, 4), Net(0, 4)
    adamw = warmed_up(a, torch.optim.AdamW(a.parameters(), 0.01, weight_decay=0.1), range(4), 0.5)
    lamb = warmed_up(b, build(OneBitLamb, b.parameters()), range(4), 0.5)
    assert_same(run_ranks(4, warm_ups)[0], [adamw, adamw, lamb, lamb], 1e-8)


def own_replicas(rank):
    for kind in SCHEDULES:
        ddp = parallelize(Net(rank, 4), 2)
        train(rank, ddp, build(kind, ddp.parameters(), ddp), STEPS)
        assert copies_agree(ddp)

        # As fairseq does it: copies of the weights, and groups that name their replicas.
        replicas = ddp.module.layers[0].placement.group("replicas")
        dense, expert, lone = (nn.Parameter(torch.full((20,), float(rank))) for _ in range(3))
        groups = [{"params": [expert], "replicas": replicas}, {"params": lone, "replicas": None}]
        optimizer = build(kind, [{"params": [dense]}, *groups], weight_decay=0)
        for _ in range(STEPS):
            dense.grad, expert.grad, lone.grad = (torch.ones(20) * (rank == 2) for _ in range(3))
            optimizer.step()
        assert (dense < 0).all()
        assert (expert == 1).all() if rank % 2 else (expert < 0).all()
        assert (lone < 2).all() if rank == 2 else (lone == rank).all()


@pytest.mark.slow
def test_experts_mix_only_with_their_own_replicas():
    run_ranks(4, own_replicas)


class Many(nn.Module):
    def __init__(self):
        super().__init__()
        self.small = nn.ParameterList(torch.randn(100) for _ in range(200))
        self.moe = layer_with("built-in").float()

    def forward(self, x):
        return self.moe(x.float()).sum() + torch.cat(list(self.small)).sin().sum()


def counted(rank):
    def step(optimizer, counting=traffic):
        ddp.zero_grad()
        with ddp.no_sync():
            add_aux_loss(ddp, ddp(tokens(3, rank))).backward()
        loss = add_aux_loss(ddp, ddp(tokens(3, rank)))
        with counting() as sent:
            loss.backward()
            optimizer.step()
        return sent

    ddp = parallelize(Many(), 1)
    full = 4 * sum(p.numel() for p in ddp.parameters())
    for kind in SCHEDULES:
        optimizer = build(kind, ddp.parameters(), ddp)
        sent = [
            step(optimizer, traffic if i in (1, 6, 8) else contextlib.nullcontext) for i in range(9)
        ]
        assert full <= sent[1].bytes < 1.01 * full
        assert sent[6].calls == 5  # The gradient's norm, then each phase's scales and signs.
        assert 30 * sent[6].bytes <= full
    assert (sent[8].calls, sent[8].bytes) == (1, 8)  # A local step.

    del optimizer
    gc.collect()
    assert step(torch.optim.SGD(ddp.parameters())).bytes == full  # DDP is back.


@pytest.mark.slow
def test_ddp_stops_and_few_calls_carry_30_times_fewer_bytes():
    run_ranks(2, counted)


def overflows(rank):
    for kind in SCHEDULES:
        outcomes = []
        for bad in (None, math.inf, math.nan, "scaler"):
            torch.manual_seed(0)
            model = DistributedDataParallel(nn.Linear(7, 3))
            optimizer = build(kind, model.parameters(), model)
            scaler = torch.amp.GradScaler("cpu", enabled=bad == "scaler")
            for step in range(STEPS):
                for spoilt in [True] * (bad is not None) + [False]:
                    optimizer.zero_grad()
                    factor = (math.inf if bad == "scaler" else bad) if spoilt and rank else 1
                    loss = model(tokens(4, 2 * step + rank).float()).square().mean()
                    scaler.scale(factor * loss).backward()
                    expects = spoilt and bad != "scaler"
                    with pytest.warns(match="Skipping") if expects else contextlib.nullcontext():
                        scaler.step(optimizer)
                    scaler.update()
            assert optimizer.skipped_steps == STEPS * (bad is not None)
            outcomes.append((model.state_dict(), optimizer.state_dict()["state"]))
        assert_identical(outcomes[1:], outcomes[:1] * 3)


def test_an_overflow_on_one_rank_leaves_no_trace_on_any():
    run_ranks(2, overflows)


def idle(rank):
    for kind, experts in zip(SCHEDULES, ["listed", "built-in", "listed"], strict=True):
        layer = layer_with(experts, balance_weight=0)
        model = nn.ModuleList([table := nn.Embedding(50, 7).double(), layer])
        shard_experts(model, 1)
        freeze = {"var_freeze_step" if kind is ZeroOneAdam else "freeze_step": 5}
        optimizer, start = (
            build(kind, model.parameters(), model, weight_decay=0, **freeze),
            table.weight.clone(),
        )
        torch.manual_seed(rank)
        for step in range(60):  # Rows from 10 on are never used, and experts 2 and 3 wake late.
            optimizer.zero_grad()
            x, ids = (
                table(torch.randint(10, (16,))),
                torch.rand(16, 2 if step < 20 else 4).argsort(),
            )
            (layer(x, routing=layer.router(x, None, 2, ids[:, :2])) - x).square().mean().backward()
            optimizer.step()
        assert max(p.abs().max() for p in layer.parameters()) < 3
        assert (table.weight - start)[10:].abs().max() < 0.5


@pytest.mark.slow
def test_idle_experts_and_unused_rows_do_not_run_away():
    run_ranks(2, idle)


def odd_gradients(rank):
    for kind in SCHEDULES:
        weights = nn.ParameterList([torch.ones(9), torch.ones(()), torch.ones(3, 2).bfloat16().T])
        frozen = nn.Parameter(torch.ones(2), requires_grad=False)
        optimizer = build(kind, [*weights, frozen], weight_decay=0)
        for _ in range(STEPS):
            weights[0].grad, weights[2].grad = torch.zeros(9), torch.zeros(2, 3).bfloat16()
            optimizer.step()
        assert all((weight == 1).all() for weight in weights)
        for _ in range(5):
            weights[0].grad = torch.randn(9) + rank
            optimizer.step()
        if kind is ZeroOneAdam:
            assert not copies_agree(weights)
            optimizer.synchronize()
        assert copies_agree(weights)
        assert all((weight - 1).abs().max() < 1 for weight in weights)
        assert (frozen == 1).all()
        assert not optimizer.state[frozen]
        frozen.requires_grad_().grad = torch.ones(2)
        with pytest.raises(ValueError, match="frozen at the first step"):
            optimizer.step()


def test_zero_and_missing_gradients():
    run_ranks(3, odd_gradients)


def refusals(rank):
    with pytest.raises(ValueError, match="FSDP2"):
        OneBitAdam(parallelize(Net(0, 4), fsdp=True).parameters())
    ddp = parallelize(Net(0, 4))
    with pytest.raises(ValueError, match="params lacks dense.weight"):
        OneBitAdam(ddp.module.layers.parameters(), model=ddp)
    for model in (None, ddp.module.layers[0]):
        with pytest.raises(ValueError, match="give model="):
            train(rank, ddp, OneBitAdam(ddp.parameters(), model=model), 1)
    train(rank, ddp, first := OneBitAdam(ddp.parameters(), model=ddp), 1)
    (late := OneBitAdam(ddp.parameters())).load_state_dict(first.state_dict())
    late._attach(ddp)  # As MoEStrategy does, after configure_optimizers.
    with pytest.raises(ValueError, match="give model="):
        train(rank, ddp, late, 2)
    with pytest.raises(ValueError, match="disagree on the optimizer.*'freeze_step': 2"):
        OneBitAdam(nn.Linear(1, 1).parameters(), freeze_step=1 + rank).step()
    with pytest.raises(ValueError, match="disagree on the shapes"):
        OneBitAdam(nn.Linear(1, 1 + rank).parameters()).step()
    if rank == 0:  # Alone, so a collective would hang.
        (table := nn.Embedding(3, 2, sparse=True))(torch.tensor([1])).sum().backward()
        with pytest.raises(TypeError, match="sparse"):
            OneBitAdam(table.parameters()).step()
    dist.barrier()


def test_what_would_hang_or_mix_experts_is_refused():
    run_ranks(2, refusals)


@pytest.mark.parametrize(
    ("kind", "group", "options", "message"),
    [
        (OneBitAdam, {}, {"lr": -1}, "lr is -1"),
        (OneBitAdam, {"betas": (0.9, 1)}, {}, r"betas\[1\] is 1"),
        (OneBitAdam, {}, {"freeze_step": 0}, "freeze_step is 0"),
        (OneBitAdam, {"freeze_step": 7}, {}, "all groups share"),
        (OneBitAdam, {}, {"amsgrad": True}, "amsgrad is True"),
        (OneBitAdam, {}, {"comm_backend_name": "mpi"}, "comm_backend_name is 'mpi'"),
        (OneBitAdam, {"exp_avg_mask": torch.ones(1)}, {}, "need no mask"),
        (OneBitAdam, {"non_freeze": True}, {}, "non_freeze"),
        (OneBitAdam, {"replicas": [0]}, {}, r"replicas is \[0\]"),
        (OneBitAdam, {}, {"model": "net"}, "model is a str"),
        (OneBitLamb, {}, {"max_coeff": 0.001}, "max_coeff is 0.001"),
        (ZeroOneAdam, {}, {"local_step_clipper": 0.5}, "local_step_clipper is 0.5"),
    ],
)
def test_bad_options(kind, group, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kind([{"params": [nn.Parameter(torch.ones(1))], **group}], **options)
