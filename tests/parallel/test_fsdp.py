"""FSDP2 with parameters of several dtypes, and with selective activation checkpointing."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from moe_integrations import MoE, add_aux_loss, clip_grad_norm_, full_state_dict, parallelize
from moe_integrations.checkpoint import load_checkpoint, save_checkpoint
from tests.models import DIM, LR, MAX_NORM, Stacked, assert_same, batch, layer_with, loss_of
from tests.ranks import run_ranks


class Blocks(nn.Module):
    def __init__(self, block, call=lambda block, x: block(x), gain=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.call = nn.ModuleList(block() for _ in range(2)), call
        self.gain = nn.Parameter(torch.ones(DIM, dtype=gain))  # The root's only parameter.

    def forward(self, x):
        for block in self.blocks:
            x = self.call(block, x)
        return x * self.gain


def train(model, ranks, steps=range(2), **options):
    """On the joined batches of `ranks`. Each step has two backward passes."""
    optimizer, norms = torch.optim.SGD(model.parameters(), LR, **options), []
    for step in steps:
        for index in (2 * step, 2 * step + 1):
            x = torch.cat([batch(rank, index) for rank in ranks]).requires_grad_()
            add_aux_loss(model, loss_of(model(x)) / len(ranks)).backward()
        norms.append(float(clip_grad_norm_(model, MAX_NORM)))
        optimizer.step()
        optimizer.zero_grad()
    return full_state_dict(model), norms


class ScaledExperts(Stacked):
    def __init__(self):
        super().__init__(4)
        self.scale = nn.Parameter(torch.rand(4, 1))

    def forward(self, rows, counts):
        return super().forward(rows, counts) * self.scale.repeat_interleave(counts, 0)


class MixedBlock(nn.Module):
    """In fp64, with fp32 in a module that is called, one that is only read, itself and experts."""

    def __init__(self):
        super().__init__()
        self.norm, self.read = nn.LayerNorm(DIM), nn.Linear(DIM, DIM, bias=False)
        self.wide = nn.Parameter(torch.rand(DIM, dtype=torch.float64))
        self.narrow = nn.Parameter(torch.rand(DIM))
        self.mix = nn.Linear(DIM, DIM, dtype=torch.float64)
        self.moe = MoE(DIM, None, 4, experts=ScaledExperts())
        self.moe.router.double()

    def forward(self, x):
        h = self.norm(x.float()).double() @ self.read.weight.double() * self.wide + self.narrow
        return x + self.moe(self.mix(h))


def with_mixed_dtypes(rank, folder):
    model = parallelize(Blocks(MixedBlock, gain=torch.float32), 2, fsdp=True)
    for parameter in model.parameters():
        assert isinstance(parameter, DTensor) == (parameter.dtype == torch.float64)
    _, first = train(model, [rank], [0], foreach=True)  # As on a GPU.
    save_checkpoint(folder, model)

    model = parallelize(Blocks(MixedBlock, gain=torch.float32), 1, fsdp=True)
    load_checkpoint(folder, model)
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)  # New parameters.
    state, second = train(model, [rank], [1])
    return state, first + second


@pytest.mark.slow_except("2")
@pytest.mark.parametrize("size", [2, 4])
def test_parameters_of_two_dtypes_train_as_in_one_process(size, tmp_path):
    found = run_ranks(size, with_mixed_dtypes, tmp_path / "checkpoint")
    state, norms = train(Blocks(MixedBlock, gain=torch.float32), range(size))
    assert_same(found[0][0], state, 1e-6)
    for _, own_norms in found:
        assert own_norms == pytest.approx(norms, rel=1e-6)


class Block(nn.Module):
    def __init__(self, kind="built-in"):
        super().__init__()
        self.mix, self.moe = nn.Linear(DIM, DIM, dtype=torch.float64), layer_with(kind)

    def forward(self, x):
        return x + self.moe(self.mix(x))


def with_a_replica_that_has_no_rows(rank):
    return train(parallelize(Blocks(lambda: Block("stacked")), 1, fsdp=True), [rank])


def test_experts_may_take_a_short_cut_on_one_replica():
    state, _ = run_ranks(2, with_a_replica_that_has_no_rows)[0]
    assert_same(state, train(Blocks(lambda: Block("stacked")), range(2))[0])


def all_sharded(_):
    model = Blocks(Block, gain=torch.float32)
    model.blocks[0].mix.float().requires_grad_(False)
    return all(isinstance(p, DTensor) for p in parallelize(model, fsdp=True).parameters())


def test_all_is_sharded_if_each_unit_trains_one_dtype():
    assert all(run_ranks(2, all_sharded))


def selectively(place, kind):
    """The products are saved: torch's, and the experts'."""
    saved = [torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.moe_integrations.expert_mlp]
    contexts = functools.partial(create_selective_checkpoint_contexts, [op.default for op in saved])
    if place == "inside the unit":
        return Blocks(lambda: checkpoint_wrapper(Block(kind), context_fn=contexts))
    call = functools.partial(checkpoint, use_reentrant=False, context_fn=contexts)
    return Blocks(lambda: Block(kind), call)


def with_selective_checkpointing(rank, kind):
    places = "inside the unit", "round the unit"
    models = (parallelize(selectively(place, kind), 2, fsdp=True) for place in places)
    return [train(model, [rank]) for model in models]


@pytest.mark.slow_except("2-built-in")
@pytest.mark.parametrize(("size", "kind"), [(2, "built-in"), (4, "listed")])
def test_selective_checkpointing_changes_nothing(size, kind):
    expected, norms = train(Blocks(lambda: Block(kind)), range(size))
    for state, found_norms in run_ranks(size, with_selective_checkpointing, kind)[0]:
        assert_same(list(state.values()), list(expected.values()))
        assert found_norms == pytest.approx(norms, rel=1e-10)
