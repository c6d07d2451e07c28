"""Training and resuming with an optimizer's state spread over the ranks."""

import copy

import pytest
import torch

from moe_integrations import add_aux_loss, full_state_dict, parallelize
from moe_integrations.checkpoint import load_checkpoint, save_checkpoint
from moe_integrations.collectives.groups import from_every_rank
from moe_integrations.optim import ZeroRedundancyOptimizer
from moe_integrations.parallel.state import full_optimizer_state
from tests.models import assert_same, layer_with, loss_of, tokens


def train(model, optimizer, steps, rank=0, ranks=1):
    for step in steps:
        optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
        optimizer.zero_grad()
        x = tokens(13, step).tensor_split(ranks)[rank]
        add_aux_loss(model, ranks * loss_of(model(x))).backward()
        optimizer.step()


def spread(kind, layout, seed=0):
    model = parallelize(layer_with(kind, seed=seed), **layout)
    return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, model, momentum=0.5)


def resumed(rank, ranks, kind, layout, folder):
    whole = layer_with(kind)
    train(whole, plain := torch.optim.SGD(whole.parameters(), momentum=0.5), range(3))

    model, optimizer = spread(kind, layout)
    train(model, optimizer, range(2), rank, ranks)
    kept = sum(state["momentum_buffer"].numel() for state in optimizer.state.values())
    every = from_every_rank(kept, None)
    assert sum(every) == sum(p.numel() for p in whole.parameters())  # Each element once.
    assert min(every) > 0
    save_checkpoint(folder, model, optimizer)

    model, optimizer = spread(kind, layout, seed=1)
    load_checkpoint(folder, model, optimizer)
    optimizer.load_state_dict(own := copy.deepcopy(optimizer.state_dict()))
    train(model, optimizer, [2], rank, ranks)
    assert_same(full_state_dict(model), {} if rank else whole.state_dict())
    state = full_optimizer_state(model, optimizer)
    assert_same(state.get("state"), None if rank else plain.state_dict()["state"])
    with pytest.raises(ValueError, match="the part of another rank"):
        optimizer.load_state_dict(own | {"owned": [99]})
