"""Who is dropped, worked out by hand."""

import pytest
import torch

from moe_integrations import MoE, Routing, routing_stats
from tests.models import DIM, assert_same, layer_with, tokens


def kept(ids, scores=None, experts=2, training=True, **options):
    """For each assignment, whether it adds to the output."""
    ids = torch.tensor(ids)
    constant = torch.nn.ModuleList(torch.nn.Identity() for _ in range(experts))
    layer = MoE(1, None, experts, 1, experts=constant, **options).train(training)
    weights = 2.0 ** torch.arange(ids.shape[1]).expand(ids.shape)
    probs = None if scores is None else torch.tensor(scores)[:, None].expand(-1, experts)
    y = layer(torch.ones(len(ids), 1), routing=Routing(ids, weights, probs))
    result = [[int(total) >> j & 1 for j in range(ids.shape[1])] for total in y[:, 0].tolist()]
    assert routing_stats(layer)[""]["drops"] == ids.numel() - sum(map(sum, result))
    return result


@pytest.mark.parametrize(
    ("count", "factor", "seats"),
    [
        (5, 100.0, 5),
        (5, 0.01, 1),
        (1, 0.01, 1),
        (5, 1.5, 4),
        (5, -1.5, 4),
        (5, -9, 5),
        (20, 1.1, 11),
        (1001, 1.001, 502),
    ],
)
def test_all_tokens_on_one_expert(count, factor, seats):
    assert kept([[0]] * count, capacity_factor=factor) == [[1]] * seats + [[0]] * (count - seats)


def test_first_choices_are_seated_before_second_ones():
    ids = [[0, 1], [0, 1], [1, 0], [0, 1]]  # Two seats each.
    assert kept(ids, capacity_factor=0.5) == [[1, 1], [1, 0], [1, 0], [0, 0]]


def test_seats_by_score():
    ids, scores = [[0, 1], [0, 1], [1, 0], [0, 1]], [0.5, 0.7, 0.1, 0.9]
    assert kept(ids, scores, capacity_factor=0.5, seat_by="score") == [
        [0, 0],
        [1, 0],
        [1, 0],
        [1, 1],
    ]


def test_another_factor_in_evaluation():
    options = {"capacity_factor": 0.5, "eval_capacity_factor": 0}
    assert kept([[0]] * 4, **options) == [[1], [0], [0], [0]]
    assert kept([[0]] * 4, training=False, **options) == [[1]] * 4
    assert kept([[0]] * 4, training=False, capacity_factor=0.5) == [[1], [0], [0], [0]]


def test_options_in_a_call_last_for_that_call():
    layer, x = layer_with("built-in", capacity_factor=0.5), tokens(12, 0)
    before = layer(x)
    assert before.shape == (12, DIM)
    assert_same(layer(x, top_k=3, capacity_factor=0), layer_with("built-in", top_k=3)(x), 0)
    assert_same(layer(x), before, 0)
