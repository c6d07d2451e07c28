"""Options and layouts, drawn at random together, train to the weights of one process in fp64."""

import contextlib
import functools
import random

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from moe_integrations import (
    MoE,
    add_aux_loss,
    balance_on_step,
    clip_grad_norm_,
    full_state_dict,
    parallelize,
    routing_stats,
)
from moe_integrations.checkpoint import load_checkpoint, save_checkpoint
from moe_integrations.routing import CosineRouter, GroupLimited, Router
from tests.models import DIM, KINDS, LR, Stacked, assert_same, listed, loss_of, tokens
from tests.parallel.layouts import without_sync
from tests.ranks import run_ranks

HIDDEN, LENGTH, MICRO_BATCHES = 12, 3, 2
SELECTIVE = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
CHECKPOINTING = {
    "reentrant": {"use_reentrant": True},
    "plain": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": SELECTIVE},
}


def draw_case(seed, ranks):
    """Only options that promise the answer of one process. The two steps have a layout each."""
    pick = random.Random(f"{ranks} {seed}").choice

    def one_of_each(**values):
        return {name: pick(options) for name, options in values.items()}

    case = one_of_each(
        kind=["built-in", *KINDS],
        experts=[6, 12] if ranks % 3 == 0 else [4, 8],
        checkpointing=[None, *CHECKPOINTING],
        frozen=[None, None, None, "experts", "router"],
        tensor_parallel=[1, 1, 2] if ranks % 2 == 0 else [1],
        masked=[False, True],
        no_sync=[False, True],
        max_norm=[0.1, 1e3],
        cosine=[False, False, True],
    )
    case["router"] = one_of_each(
        scores=["softmax", "sigmoid"],
        choice=[None, GroupLimited(2, 1)],
        normalize=[None, False, True],
        scale=[1.0, 2.5],
        bias_rate=[0.0, 0.05],
    )
    case["layer"] = one_of_each(
        top_k=[1, 2] if case["router"]["choice"] else [1, 2, 3],
        weigh_input=[False, False, True],
        shared_hidden_dim=[0, 3],
        balance_weight=[0.0, 0.3, 0.3],
        z_weight=[0.0, 0.05],
        balance_loss=["switch", "gshard"],
        balance_scope=["global", "sequence", "step"],
    )
    if case["layer"]["shared_hidden_dim"]:
        case["layer"] |= one_of_each(shared_gate=[False, True])
    if case["kind"] == "built-in":
        activations = ["swiglu", "geglu", "clamped_swiglu", "relu2", "gelu", torch.tanh]
        case["layer"] |= one_of_each(activation=activations, bias=[False, True])

    sizes = [
        (owners, slices)
        for owners in range(1, ranks + 1)
        for slices in range(1, ranks + 1 if case["kind"] == "built-in" else 2)
        if ranks % (owners * slices) == case["experts"] % owners == HIDDEN % slices == 0
        and owners * slices % case["tensor_parallel"] == 0
    ]
    case["layouts"] = []
    for owners, slices in (pick(sizes), pick(sizes)):
        layout = {"expert_parallel": owners, "expert_slices": slices}
        modes = ["auto", "model", "data"]
        layout |= one_of_each(slice_mode=modes, chunks=[1, 2, 3], fsdp=[False, True])
        nodes = [n for n in range(2, owners * slices) if owners * slices % n == n % slices == 0]
        if node := pick([None, *nodes]):
            layout |= {"two_level": True, "ranks_per_node": node}
        case["layouts"].append(layout)
    case["sequences"] = [pick([0, 1, 2, 5]) for _ in range(2 * MICRO_BATCHES * ranks)]
    return case


class Block(nn.Module):
    def __init__(self, case, backend):
        super().__init__()
        count, options = case["experts"], case["layer"] | {"backend": backend}
        kind = functools.partial(CosineRouter, projection_dim=3) if case["cosine"] else Router
        options["router"] = kind(DIM, count, **case["router"])
        if own := {"stacked": Stacked, "listed": listed}.get(case["kind"]):
            options["experts"] = own(count)
        self.mix, self.moe = (
            nn.Linear(DIM, DIM),
            MoE(DIM, None if own else HIDDEN, count, **options),
        )
        if case["frozen"]:
            getattr(self.moe, case["frozen"]).requires_grad_(False)

    def forward(self, x, mask):
        return x + self.moe(self.mix(x), mask)


class Model(nn.Module):
    def __init__(self, case, seed, checkpointing=None, backend="auto"):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.checkpointing = nn.Linear(DIM, DIM), checkpointing
        self.blocks = nn.ModuleList(Block(case, backend) for _ in range(2))
        self.double()

    def forward(self, x, mask):
        x = self.first(x)
        for block in self.blocks:
            if self.checkpointing:
                x = checkpoint(block, x, mask, **CHECKPOINTING[self.checkpointing])
            else:
                x = block(x, mask)
        return x


def optimizer_of(model):
    optimizer = torch.optim.SGD(model.parameters(), LR, momentum=0.5)
    balance_on_step(model, optimizer)
    return optimizer


def train(model, optimizer, case, step, data_ranks):
    """A step on the joined batches of `data_ranks`. Returns what all ranks should see of it."""
    seen = []
    for micro in range(MICRO_BATCHES):
        seeds = [(2 * rank + step) * MICRO_BATCHES + micro for rank in data_ranks]
        x = torch.cat([tokens(case["sequences"][seed] * LENGTH, seed) for seed in seeds])
        x = x.view(-1, LENGTH, DIM)
        skip = case["no_sync"] and micro < MICRO_BATCHES - 1 and type(model) is not Model
        with without_sync(model, skip):
            loss = loss_of(model(x, x[..., 0] > -0.5 if case["masked"] else None)) / len(seeds)
            (total := add_aux_loss(model, loss)).backward()
        seen += [(total - loss).detach(), [s["counts"] for s in routing_stats(model).values()]]
    seen.append(clip_grad_norm_(model, case["max_norm"]))
    optimizer.step()
    optimizer.zero_grad()
    return seen


@contextlib.contextmanager
def naming(seed, case):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"seed {seed}: {case}") from error


def on_ranks(rank, ranks, seeds, folder):
    found, meshes = [], {1: {}}
    if ranks % 2 == 0:
        mesh = init_device_mesh("cpu", (ranks // 2, 2), mesh_dim_names=("dp", "tp"))
        meshes[2] = {"mesh": mesh, "tensor_parallel": "tp"}
    for seed in seeds:
        with naming(seed, case := draw_case(seed, ranks)):
            found.append(in_its_layouts(case, rank, meshes[case["tensor_parallel"]], folder))
    return found


def in_its_layouts(case, rank, mesh, folder):
    """A checkpoint leads from the first to the second."""
    seen = []
    for step, layout in enumerate(case["layouts"]):
        model = parallelize(Model(case, rank + step, case["checkpointing"]), **layout, **mesh)
        optimizer = optimizer_of(model)
        if step:
            load_checkpoint(folder, model, optimizer)
        seen += train(model, optimizer, case, step, [rank // case["tensor_parallel"]])
        if not step:
            save_checkpoint(folder, model, optimizer)
    return seen, full_state_dict(model)


def in_one_process(case, ranks):
    model, data_ranks = Model(case, 0, backend="reference"), range(ranks // case["tensor_parallel"])
    optimizer = optimizer_of(model)
    seen = [item for step in (0, 1) for item in train(model, optimizer, case, step, data_ranks)]
    return seen, model.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "count"), [(2, 8), (3, 2), (4, 6)])
def test_equals_one_process(ranks, count, tmp_path):
    found = run_ranks(ranks, on_ranks, ranks, range(count), tmp_path / "checkpoint", seconds=240)
    for seed, results in enumerate(zip(*found, strict=True)):
        with naming(seed, case := draw_case(seed, ranks)):
            seen, state = in_one_process(case, ranks)
            assert_same(results[0][1], state)
            assert_same([own for own, _ in results], [seen] * ranks)
