"""Resuming is exact at the same size, and loses no pending error at another."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from moe_integrations import full_state_dict
from moe_integrations.checkpoint import load_checkpoint, save_checkpoint
from moe_integrations.collectives.groups import from_every_rank
from moe_integrations.optim import OneBitAdam, OneBitLamb, ZeroOneAdam
from moe_integrations.parallel.state import full_optimizer_state, own_optimizer_state
from tests.optim.cases import SCHEDULES, STEPS, assert_identical, fresh, train
from tests.ranks import run_ranks

SAMPLE = Path(__file__).parents[1] / "samples" / "optimizers-v1.pt"
# Before the freeze, at it and after it; for 0/1 Adam also inside an interval.
STOPS = {OneBitAdam: (0, 3, 5), OneBitLamb: (2, 5), ZeroOneAdam: (3, 5, 10)}


def resume_in_every_way(rank, kind, experts, layout, folder):
    model, optimizer = fresh(kind, experts, layout)
    saved = {}
    for stop in STOPS[kind]:
        train(rank, model, optimizer, stop)
        save_checkpoint(folder / str(stop), model, optimizer)
        full = full_state_dict(model), full_optimizer_state(model, optimizer)
        own = copy.deepcopy((model.module.state_dict(), optimizer.state_dict()))
        saved[stop] = own, from_every_rank(full, None)[0]
    train(rank, model, optimizer, STEPS)
    expected = copy.deepcopy((list(model.parameters()), optimizer.state_dict()["state"]))

    model, optimizer = fresh(kind, experts, layout, seed=1)  # Later loads find it frozen.
    for stop, (own, full) in reversed(saved.items()):
        for way in ("folder", "own", "full"):
            if way == "folder":
                load_checkpoint(folder / str(stop), model, optimizer)
            else:
                weights, state = own if way == "own" else full
                model.module.load_state_dict(weights)
                optimizer.load_state_dict(
                    state if way == "own" else own_optimizer_state(model, optimizer, state)
                )
            assert optimizer.steps == stop
            train(rank, model, optimizer, STEPS)
            assert_identical((list(model.parameters()), optimizer.state_dict()["state"]), expected)


@pytest.mark.slow_except("2-OneBitAdam-built-in-layout0")
@pytest.mark.parametrize(
    ("size", "kind", "experts", "layout"),
    [
        (2, OneBitAdam, "built-in", (1,)),
        (4, OneBitLamb, "built-in", (1, 2)),
        (4, ZeroOneAdam, "listed", (2,)),
    ],
)
def test_resuming_is_exact_in_every_phase(size, kind, experts, layout, tmp_path):
    run_ranks(size, resume_in_every_way, kind, experts, layout, tmp_path)


def totals(state):
    """What the replicas add up to, for each parameter."""
    sums = {}
    for index, entries in state["state"].items():
        for key, value in entries.items():
            name, _, place = key.partition("@")
            share = 1 if name == "server_error" or not place else 1 / int(place.split("/")[1])
            where = index, "pending" if name.endswith("error") else name
            sums[where] = sums.get(where, 0) + share * torch.as_tensor(value).double()
    return sums


def stopped(rank, folder):
    model, optimizer = fresh(ZeroOneAdam, "built-in", (1,))
    train(rank, model, optimizer, 10)
    save_checkpoint(folder, model, optimizer)
    theirs = from_every_rank(optimizer.state_dict(), None)[1 - rank]
    with pytest.raises(ValueError, match=f"lacks '.*@{rank}/2'.*gathered_state_dict"):
        optimizer.load_state_dict(theirs)
    return totals(full_optimizer_state(model, optimizer) or {"state": {}})


def moved(rank, folder, layout):
    model, optimizer = fresh(ZeroOneAdam, "built-in", layout)
    load_checkpoint(folder, model, optimizer)
    state = copy.deepcopy(full_optimizer_state(model, optimizer))
    train(rank, model, optimizer, STEPS)
    return state, full_state_dict(model)


def test_another_size_loses_no_error_and_no_local_step(tmp_path):
    before = run_ranks(2, stopped, tmp_path)[0]
    assert all(before[index, "pending"].abs().max() > 1e-3 for index in range(5))
    for size, layout in [(3, (1,)), (2, (2,))]:
        assert_close(
            totals(run_ranks(size, moved, tmp_path, layout)[0][0]), before, rtol=0, atol=1e-5
        )


def continued(kind, state):
    weight = nn.Parameter(torch.zeros(3))
    optimizer = kind([weight])
    optimizer.load_state_dict(state)
    while optimizer.steps < STEPS:
        weight.grad = torch.ones(3)
        optimizer.step()
    return weight.detach(), optimizer.state_dict()["state"][0]


def test_the_first_format_opens_and_one_process_pays_out_its_errors():
    """The sample holds two ranks' gathered state after step 10, and what step 12 gave."""
    for kind in SCHEDULES:
        state, expected = torch.load(SAMPLE, weights_only=True)[kind.__name__]
        weight, left = continued(kind, state)
        assert_close(weight, expected)
        assert not [key for key in left if "error" in key]

    state = torch.load(SAMPLE, weights_only=True)["OneBitAdam"][0]
    owed = totals(state)[0, "pending"].float()
    momentum = 0.9 * (0.9 * state["state"][0]["exp_avg"] + 0.1 + owed) + 0.1
    assert_close(continued(OneBitAdam, state)[1]["exp_avg"], momentum)
    with pytest.raises(ValueError, match="format 'OneBitAdam 1'; it must be 'OneBitLamb 1'"):
        continued(OneBitLamb, state)


def test_state_keeps_fp32_beside_bf16_weights():
    weight = nn.Parameter(torch.ones(9).bfloat16())
    weight.grad = torch.randn(9).bfloat16()
    (optimizer := OneBitAdam([weight])).step()
    (loaded := OneBitAdam([weight])).load_state_dict(optimizer.state_dict())
    assert loaded.state[weight]["exp_avg"].dtype == torch.float32
    assert_identical(loaded.state[weight], optimizer.state[weight])
