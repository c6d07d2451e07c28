"""The layouts, training in them, and the comparison with one process."""

import contextlib
import random
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import Replicate

from moe_integrations import (
    add_aux_loss,
    aux_loss_in_backward,
    clip_grad_norm_,
    expert_ranks,
    full_state_dict,
    parallelize,
)
from moe_integrations.experts.expert_map import ExpertMap
from tests import models
from tests.models import LR, MAX_NORM, MICRO_BATCHES, STEPS, Net, assert_same, batch, loss_of
from tests.ranks import here, run_ranks


def shuffled_maps():
    """Inside, each layer that is sharded gets a random map of its own."""
    generator = random.Random(0)

    def shuffled(num_experts, owners, slices):
        order = generator.sample(range(num_experts), num_experts)
        return ExpertMap(tuple(tuple(order[owner::owners]) for owner in range(owners)), slices)

    return mock.patch.object(ExpertMap, "initial", shuffled)


def skewed_loads(model, seed):
    """For `rebalance_experts`: the experts that rank 0 now holds are far busier than the rest."""
    generator = torch.Generator().manual_seed(seed)
    return {
        name: (1 + torch.rand(len(ranks), generator=generator)) * (1 + 9 * (ranks == 0))
        for name, ranks in expert_ranks(model).items()
    }


def without_sync(model, skip):
    if hasattr(model, "set_requires_gradient_sync"):
        model.set_requires_gradient_sync(not skip)
    elif skip:
        return model.no_sync()
    return contextlib.nullcontext()


def train(rank, ranks, options):
    options = dict(options)
    tensor_parallel, meta = options.pop("tensor_parallel", 1), options.pop("meta", False)
    no_sync, experts = options.pop("no_sync", True), options.pop("experts", models.EXPERTS)
    net = Net(rank, experts, options.pop("reentrant", None), device="meta" if meta else None)
    if tensor_parallel > 1:
        mesh = init_device_mesh(
            here().type, (ranks // tensor_parallel, tensor_parallel), mesh_dim_names=("dp", "tp")
        )
        options |= {"mesh": mesh, "tensor_parallel": "tp"}
        if options.get("fsdp"):
            net.dense.load_state_dict(Net().dense.state_dict())
            parallelize_module(net.dense, mesh["tp"], ColwiseParallel(output_layouts=Replicate()))
    optimizer = torch.optim.SGD(net.parameters(), LR, momentum=0.5)  # Built before the sharding.
    if meta:  # The seed has made the dense layer, and goes on with the MoE layers.
        assert all(parameter.is_meta for parameter in net.layers.parameters())
    model = parallelize(net, **options)
    if options.get("fsdp"):
        optimizer = torch.optim.SGD(net.parameters(), LR, momentum=0.5)

    norms, auxes = [], []
    for step in range(STEPS):
        for micro in range(MICRO_BATCHES):
            with without_sync(model, no_sync and micro < MICRO_BATCHES - 1):
                loss = loss_of(model(batch(rank // tensor_parallel, step * MICRO_BATCHES + micro)))
                total = add_aux_loss(model, loss)
                (total / MICRO_BATCHES).backward()
            auxes.append((total - loss).item())
        norms.append(clip_grad_norm_(model, MAX_NORM).item())
        optimizer.step()
        optimizer.zero_grad()
    return full_state_dict(model), norms, auxes


def layout(ranks, expert_parallel, expert_slices=1, **options):
    options = {"expert_parallel": expert_parallel, "expert_slices": expert_slices, **options}
    name = "-".join(f"{key.removeprefix('expert_')}={value}" for key, value in options.items())
    return ranks, options, f"{ranks}ranks-{name}"


LAYOUTS = [
    *(layout(ranks, "auto") for ranks in (2, 3, 4, 6, 8)),
    *(layout(*sizes) for sizes in [(2, 1), (3, 1), (4, 2), (6, 2), (6, 3)]),
    layout(8, 4, experts=8),
    layout(4, 2, no_sync=False),
    *(
        layout(*sizes, slice_mode=mode)
        for sizes in [(2, 1, 2), (3, 1, 3), (4, 2, 2), (8, 2, 2)]
        for mode in ("model", "data")
    ),
    layout(6, 2, 3, experts=2),
    layout(8, 2, 4),
    *(layout(*sizes, fsdp=True) for sizes in [(2, 2), (3, 1), (4, 2), (6, 2), (8, 2, 2)]),
    layout(4, 1, 2, fsdp=True, slice_mode="data"),
    layout(4, 2, fsdp=True, no_sync=False, reentrant=False),
    *(layout(*sizes, tensor_parallel=2) for sizes in [(2, 2), (4, 4), (4, 1, 2), (8, 4)]),
    layout(6, 3, tensor_parallel=3),
    layout(4, 2, tensor_parallel=2, fsdp=True),
    layout(2, 2, meta=True),
    layout(8, 2, 2, meta=True),
    *(layout(4, 2, reentrant=reentrant) for reentrant in (True, False)),
    layout(4, 2, 2, slice_mode="data", reentrant=False),
]


def variants():
    """Each layout plain, and with overlap. Where it fits two nodes, with two levels too."""
    for ranks, options, name in LAYOUTS:
        yield pytest.param(ranks, options, id=name)
        owners, slices = options["expert_parallel"], options["expert_slices"]
        exchange = ranks if owners == "auto" else owners * slices
        if exchange > 1:
            yield pytest.param(ranks, options | {"chunks": 3}, id=f"{name}-overlap")
        if exchange >= 4 and exchange // 2 % slices == 0:
            nodes = options | {"two_level": True, "ranks_per_node": exchange // 2}
            yield pytest.param(ranks, nodes, id=f"{name}-two-levels")
            nodes = nodes | {"ranks_per_node": max(2, slices), "chunks": 2}
            yield pytest.param(ranks, nodes, id=f"{name}-two-levels-overlap")


def check_layout(ranks, options, train=train):
    results = run_ranks(ranks, train, ranks, options)
    data_ranks = ranks // options.get("tensor_parallel", 1)
    state, norms, auxes = models.trained_by_the_oracle(
        data_ranks, options.get("experts", models.EXPERTS)
    )
    assert_same(results[0][0], state)
    assert all(result[0] == {} for result in results[1:])
    for _, rank_norms, rank_auxes in results:
        assert rank_norms == results[0][1]
        assert rank_norms == pytest.approx(norms, abs=1e-10, rel=0)
        assert rank_auxes == pytest.approx(auxes, abs=1e-10, rel=0)


class Stage(nn.Module):
    """Half of a `Net`, under the names that it has there."""

    def __init__(self, index):
        super().__init__()
        net = Net()
        self.dense = net.dense if index == 0 else nn.Identity()
        self.layers = nn.ModuleDict({str(index): net.layers[index]})

    def forward(self, x):
        x = self.dense(x)
        return x + next(iter(self.layers.values()))(x)


def stage_tokens(rank, step):
    """A pipeline needs micro-batches of a fixed size, but ranks may differ."""
    return models.tokens(MICRO_BATCHES * (5, 1, 8, 2)[rank], 10 * step + rank)


def train_pipeline(rank, width, options):
    mesh = init_device_mesh(here().type, (2, width), mesh_dim_names=("pp", "dp"))
    index, column = divmod(rank, width)
    model = parallelize(Stage(index), mesh=mesh["dp"], **options)
    example = stage_tokens(column, 0).chunk(MICRO_BATCHES)[0]
    shapes = {
        "input_args": example.clone().requires_grad_(index > 0),
        "output_args": example.clone().requires_grad_(),
    }
    stage = PipelineStage(model, index, 2, here(), group=mesh.get_group("pp"), **shapes)
    schedule = Schedule1F1B(stage, MICRO_BATCHES, lambda y, _: loss_of(y))
    optimizer = torch.optim.SGD(model.parameters(), LR)
    for step in range(STEPS):
        x = stage_tokens(column, step)
        with aux_loss_in_backward(model):
            schedule.step(x) if index == 0 else schedule.step(target=x)
        clip_grad_norm_(model, MAX_NORM, stages=mesh.get_group("pp"))
        optimizer.step()
        optimizer.zero_grad()
    return full_state_dict(model)


def check_pipeline(width, options):
    results = run_ranks(2 * width, train_pipeline, width, options)
    state = {name: nn.Parameter(t) for name, t in Net().state_dict().items()}
    optimizer = torch.optim.SGD(state.values(), LR)
    for step in range(STEPS):
        chunks = [stage_tokens(rank, step).chunk(MICRO_BATCHES) for rank in range(width)]
        for micro_batches in zip(*chunks, strict=True):
            y, aux = models.oracle_net(state, torch.cat(micro_batches))
            ((loss_of(y) / width + aux) / MICRO_BATCHES).backward()
        nn.utils.clip_grad_norm_(state.values(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
    assert_same(results[0] | results[width], {name: t.detach() for name, t in state.items()})
