"""Reused ranks: what goes wrong in one case does not reach the next."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from tests.ranks import reused, run_ranks


def summed(rank):
    dist.all_reduce(total := torch.tensor(rank + 1))
    assert total == 3
    return os.getpid()


def goes_wrong(rank, how):
    if rank == 0:
        return
    if how == "exits":
        os._exit(3)
    if how == "hangs":
        time.sleep(99)
    raise ZeroDivisionError


def test_ranks_are_reused_only_inside_the_block():
    with reused():
        first = run_ranks(2, summed)
        assert run_ranks(2, summed) == first
    assert len({*first, *run_ranks(2, summed), *run_ranks(2, summed)}) == 6


@pytest.mark.parametrize(
    ("how", "message"),
    [("raises", "ZeroDivisionError"), ("exits", "exit 3"), ("hangs", "did not finish")],
)
def test_a_failed_case_takes_its_ranks_with_it(how, message):
    with reused():
        first = run_ranks(2, summed)
        with pytest.raises(AssertionError, match=f"(?s)rank 1: .*{message}"):
            run_ranks(2, goes_wrong, how, seconds=1 if how == "hangs" else 60)
        assert not {*first} & {*run_ranks(2, summed)}
