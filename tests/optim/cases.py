"""Short schedules that pass through every phase in `STEPS` steps, and an MoE to train by them."""

import torch

from moe_integrations import add_aux_loss, parallelize
from moe_integrations.collectives.groups import from_every_rank
from moe_integrations.optim import OneBitAdam, OneBitLamb, ZeroOneAdam
from moe_integrations.parallel.tensors import held_experts
from tests.models import layer_with, loss_of, tokens

STEPS = 12
SCHEDULES = {
    OneBitAdam: {"freeze_step": 3},
    OneBitLamb: {"freeze_step": 3},
    # Exact at 1, 2 and 4; signs of the gradient at 3 and 5; then synchronised at 6, 7, 8 and 12.
    ZeroOneAdam: {
        "var_freeze_step": 5,
        "var_update_scaler": 2,
        "local_step_scaler": 2,
        "local_step_clipper": 4,
    },
}
LOCAL_STEPS = (9, 10, 11)


def build(kind, params, model=None, **options):
    return kind(params, 0.01, model, **{"weight_decay": 0.1} | SCHEDULES[kind] | options)


def train(rank, model, optimizer, until):
    while optimizer.steps < until:
        optimizer.zero_grad()
        add_aux_loss(model, loss_of(model(tokens(9, 10 * optimizer.steps + rank)))).backward()
        optimizer.step()


def copies_agree(model):
    """Collective. Whether all ranks that hold the same part of a weight have the same bits."""
    held, first = held_experts(model), {}
    own = {
        (name, held[id(p)].shard.marker if id(p) in held else None): p.tolist()
        for name, p in model.named_parameters()
    }
    every = from_every_rank(own, None)
    return all(first.setdefault(key, data) == data for own in every for key, data in own.items())


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def fresh(kind, experts, layout, seed=0):
    model = layer_with(experts, seed=seed)
    model = model if layout is None else parallelize(model, *layout)
    return model, build(kind, model.parameters(), model)
