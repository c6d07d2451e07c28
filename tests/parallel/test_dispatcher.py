"""A dispatcher from outside the package trains every layout to the weights of one process."""

import runpy

import pytest
import torch

from examples import dispatcher as example
from moe_integrations import serve_experts, shard_experts
from tests.models import assert_same, layer_with, tokens
from tests.parallel.layouts import check_layout, variants
from tests.ranks import run_ranks
from tests.traffic import traffic

pytestmark = pytest.mark.usefixtures("reused_ranks")


@pytest.mark.slow_except(
    "2ranks-parallel=auto-slices=1-overlap", "4ranks-parallel=2-slices=2-slice_mode=model"
)
@pytest.mark.parametrize(
    ("ranks", "options"), [case for case in variants() if "two_level" not in case.values[1]]
)
def test_equals_one_process(ranks, options):
    check_layout(ranks, options | {"dispatcher": example.PlainDispatcher})


def swapped_in(rank):
    whole, layer, x = layer_with("built-in"), layer_with("built-in"), tokens(5, rank)
    shard_experts(layer)
    shard_experts(layer, dispatcher=example.PlainDispatcher)
    with traffic() as sent, torch.no_grad():
        assert_same(layer(x), whole(x))
    assert sent.names == ["gloo:all_to_all"] * 5  # The header, and the example's four.
    with serve_experts(layer):
        for _ in range(2 * rank):
            assert_same(layer(x), whole(x))
    with pytest.raises(TypeError, match="subclass of Dispatcher"):
        shard_experts(layer, dispatcher="deepep")
    with pytest.raises(ValueError, match="two_level"):
        shard_experts(layer, dispatcher=example.PlainDispatcher, two_level=True)
    runpy.run_path(example.__file__, run_name="__main__")


def test_it_takes_the_place_of_ours_and_serves():
    run_ranks(2, swapped_in)
