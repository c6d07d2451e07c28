"""Whole layers that the first release pickled still open, and train."""

from pathlib import Path

import torch

from moe_integrations import add_aux_loss, full_state_dict
from tests.models import assert_same
from tests.ranks import run_ranks

SAMPLES = Path(__file__).parents[1] / "samples/pickled-v1"


def opened(rank):
    saved = torch.load(SAMPLES / "whole.pt", weights_only=False)
    whole, sharded = saved["layer"], torch.load(SAMPLES / f"rank-{rank}.pt", weights_only=False)
    for layer in (whole, sharded):
        assert_same(y := layer(saved["x"]), saved["y"])
        add_aux_loss(layer, y.square().sum()).backward()
        torch.optim.SGD(layer.parameters(), 1.0).step()
    assert_same(full_state_dict(sharded), {} if rank else whole.state_dict())
    whole.reset_parameters()
    sharded.reset_parameters()


def test_a_whole_and_a_sharded_layer():
    run_ranks(2, opened)
