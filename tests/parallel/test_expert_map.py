"""Experts may be anywhere: all code asks the map."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moe_integrations import full_state_dict, serve_experts, shard_experts
from moe_integrations.checkpoint import load_checkpoint, save_checkpoint
from moe_integrations.experts.expert_map import ExpertMap, Shard, ShardSpec
from tests import models
from tests.models import KINDS, Net, assert_same, layer_with, tokens
from tests.parallel import layouts
from tests.parallel.layouts import layout, shuffled_maps
from tests.ranks import run_ranks

pytestmark = pytest.mark.usefixtures("reused_ranks")


def train_and_save(rank, ranks, options):
    options = dict(options)
    folder = options.pop("folder")

    def saved(model):
        save_checkpoint(folder, model)
        return full_state_dict(model)

    with shuffled_maps(), mock.patch.object(layouts, "full_state_dict", saved):
        return layouts.train(rank, ranks, options)


CASES = [
    layout(2, 2),
    layout(4, 2, 2, slice_mode="model", two_level=True, ranks_per_node=2, chunks=2),
    layout(4, 2, 2, slice_mode="data", two_level=True, ranks_per_node=2),
    layout(8, 4, 2, two_level=True, ranks_per_node=4),
    layout(4, 2, fsdp=True),
    layout(4, 2, 2, meta=True),
    layout(4, 4, tensor_parallel=2),
    layout(2, 1),
]


@pytest.mark.slow_except(*(name for *_, name in CASES[:2]))
@pytest.mark.parametrize(("ranks", "options"), [pytest.param(*c[:2], id=c[2]) for c in CASES])
def test_a_shuffled_map_equals_one_process_and_its_checkpoint_opens_in_one(
    ranks, options, tmp_path
):
    layouts.check_layout(ranks, options | {"folder": tmp_path / "saved"}, train_and_save)
    load_checkpoint(tmp_path / "saved", net := Net(seed=9))
    data_ranks = ranks // options.get("tensor_parallel", 1)
    assert_same(net.state_dict(), models.trained_by_the_oracle(data_ranks, models.EXPERTS)[0])


def of_any_kind(rank, kind):
    whole, layer, in_order = (layer_with(kind, 8) for _ in range(3))
    shard_experts(in_order)
    with shuffled_maps():
        shard_experts(layer)
    assert layer.shard.marker != in_order.shard.marker
    with serve_experts(layer):
        for seed in range(1 + rank):
            assert_same(layer(tokens(9, seed)), whole(tokens(9, seed)))
    other = layer_with(kind, 8, seed=1).state_dict()
    layer.load_state_dict(other)
    layer.load_state_dict(layer.state_dict())
    assert_same(full_state_dict(layer), {} if rank else other)
    with pytest.raises(ValueError, match="were saved as the shard"):
        in_order.load_state_dict(layer.state_dict())
    if rank:
        in_order.follow(layer.expert_map)
    with pytest.raises(ValueError, match=r"disagree on the MoE layer's call \(expert_map\)"):
        in_order(tokens(9, 0))


@pytest.mark.parametrize("kind", KINDS)
def test_serving_and_state_dicts_follow_the_map(kind):
    run_ranks(2, of_any_kind, kind)


@given(st.permutations(range(12)), st.sampled_from([1, 2, 3, 12]), st.integers(1, 3))
def test_slots_and_shards_agree(order, owners, slices):
    expert_map = ExpertMap(tuple(map(tuple, torch.tensor(order).view(owners, -1).tolist())), slices)
    full, spec = torch.arange(12 * 10.0).view(12, 10), ShardSpec((12, 10), 1, 2)
    pieces = [spec.take(full, shard) for shard in expert_map.shards]
    assert torch.equal(spec.join(torch.cat([p.flatten() for p in pieces]), expert_map.shards), full)

    slots = expert_map.locate(torch.arange(-1, 12)[:, None]).tolist()
    assert slots[0] == [-1] * slices
    for expert, found in enumerate(slots[1:]):
        rows = [pieces[slot // (12 // owners)][slot % (12 // owners)] for slot in found]
        assert torch.equal(torch.cat(rows).sort().values, full[expert])
    for shard in expert_map.shards:
        assert tuple(Shard.from_marker(shard.marker, 12).experts) == shard.experts


@pytest.mark.parametrize("table", [((0, 1), (1, 2)), ((0, 1), (2,), (3, 4, 5)), ((0, 1), (2, 4))])
def test_a_map_holds_each_expert_once_and_equally_many_on_a_rank(table):
    with pytest.raises(ValueError, match="each expert once"):
        ExpertMap(table)
