import pytest
import torch
import torch.distributed as dist

from moe_integrations.collectives import broadcast_from_rank0, gather_to_rank0, scatter_from_rank0
from moe_integrations.collectives.groups import from_every_rank
from tests.ranks import run_ranks


def round_trip(rank, dtype):
    group = dist.new_group([1, 2, 3])  # Its first rank is not the world's.
    if rank == 0:
        return
    whole, counts, root = torch.arange(14).view(2, 7).T.to(dtype), [5, 0, 2], rank == 1
    given = whole if root else None
    part = scatter_from_rank0(given, group, counts=counts if root else None)
    assert torch.equal(part, whole.split(counts)[rank - 1])
    assert torch.equal(scatter_from_rank0(given, group), whole.tensor_split(3)[rank - 1])
    assert torch.equal(broadcast_from_rank0(given, group), whole)
    assert broadcast_from_rank0(whole[1, 0] if root else None, group) == whole[1, 0]

    out = torch.empty(7, 2, dtype=dtype)
    gathered = gather_to_rank0(part, group, out=out)
    assert (gathered is out and torch.equal(out, whole)) if root else gathered is None
    assert broadcast_from_rank0(given, group, out=out) is out
    assert torch.equal(out, whole)
    assert broadcast_from_rank0(whole[:0], group).shape == (0, 2)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int16, torch.bool], ids=str)
def test_on_any_group_with_unequal_rows(dtype):
    run_ranks(4, round_trip, dtype)


def mistaken(rank):
    with pytest.raises(ValueError, match=r"rank 0 had .*\(2,\).*rank 1 had .*\(3,\)"):
        gather_to_rank0(torch.ones(1, 2 + rank))
    with pytest.raises(ValueError, match=r"out is .*\[5\]; it must be .*\[2\]"):
        gather_to_rank0(torch.ones(1), out=torch.ones(5))
    with pytest.raises(ValueError, match="add up to 4"):
        scatter_from_rank0(torch.ones(4), counts=[1, 1])
    with pytest.raises(ValueError, match="None on rank 0"):
        broadcast_from_rank0(None)


def test_bad_input_raises_on_all_ranks():
    run_ranks(2, mistaken)


@pytest.mark.parametrize("collective", [gather_to_rank0, scatter_from_rank0, broadcast_from_rank0])
def test_without_a_process_group(collective):
    assert collective(torch.arange(3)).tolist() == [0, 1, 2]


def of_any_size(rank):
    for length in (0, 2010, 2040, 100_000):
        assert from_every_rank("x" * length * rank, None) == ["", "x" * length]


def test_values_of_any_size_reach_every_rank():
    run_ranks(2, of_any_size)
