"""Which experts move, with no ranks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_integrations.experts.expert_map import ExpertMap
from moe_integrations.experts.planner import LEAST_GAIN, balanced, imbalance


def moved(before, after):
    return np.flatnonzero(np.not_equal(before.owners, after.owners)).tolist()


def test_by_hand():
    start, loads = ExpertMap.initial(6, 2, 1), np.array([5, 5, 2, 1, 1, 2])
    assert imbalance(start, loads) == 1.5
    planned = balanced(start, loads, 2, 1)
    assert (planned.table, imbalance(planned, loads)) == (((3, 1, 2), (0, 4, 5)), 1)


@pytest.mark.parametrize("loads", [[0] * 6, [10, 10, 11, 10, 10, 9], [100, 1, 2, 1, 1, 1]])
def test_nothing_moves_for_a_small_gain(loads):
    start = ExpertMap.initial(6, 2, 1)
    assert balanced(start, np.array(loads), 2, 1) is start


def test_a_swap_within_the_node_is_preferred():
    start, loads = ExpertMap.initial(8, 4, 1), np.array([5, 1, 2, 8, 4, 9, 1, 3])
    assert moved(start, balanced(start, loads, 4, 1)) == [0, 5]  # All four owners share a node.
    assert moved(start, balanced(start, loads, 2, 1)) == [4, 6]


@given(
    st.integers(0, 2**16),
    st.sampled_from([2, 4, 8, 16]),
    st.sampled_from([1, 2, 4, 16]),
    st.sampled_from([1, 2, 3, 6, 12]),
)
def test_any_plan_gains_and_keeps_groups_together(seed, owners, node, group):
    node, expert_map = min(node, owners), ExpertMap.initial(48, owners, 1)
    for loads in np.random.default_rng(seed).lognormal(size=(3, 48)):
        before, expert_map = expert_map, balanced(expert_map, loads, node, group)
        gain = 1 - imbalance(expert_map, loads) / imbalance(before, loads)
        assert expert_map is before or gain >= LEAST_GAIN - 1e-12
        by_group = np.reshape(expert_map.owners, (-1, group))
        if node < owners and 48 // owners * node % group == 0:
            assert (np.ptp(by_group // node, axis=1) == 0).all()
        elif 48 // owners % group == 0:
            assert (np.ptp(by_group, axis=1) == 0).all()


def test_a_large_layer_ends_nearly_even_and_most_experts_stay():
    start, loads = ExpertMap.initial(256, 64, 1), np.random.default_rng(0).lognormal(0, 0.4, 256)
    planned = balanced(start, loads, 8, 1)
    assert imbalance(start, loads) > 1.4
    assert imbalance(planned, loads) < 1.05
    assert len(moved(start, planned)) < 128
