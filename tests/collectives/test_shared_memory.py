"""The links between CPU ranks on one host."""

import os
import signal
import socket
import sys
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from moe_integrations.collectives import all_to_all, shared_memory
from moe_integrations.collectives.all_to_all import start_duplex
from moe_integrations.collectives.shared_memory import SWITCH, connect, links_of
from tests.parallel.layouts import check_layout, train
from tests.ranks import run_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def linked(**options):
    connect(group := dist.new_group(**options))
    return group


def swapped(rank, group, sizes, order=None):
    """Rank r sends n · p rows to rank p, for each n. All set out before the first is awaited."""
    peers, started = range(group.size()), []
    for n in sizes:
        rows = torch.cat([torch.full((n * p, 3), 100.0 * n + rank) for p in peers])
        started.append(start_duplex(rows, [n * p for p in peers], [n * rank] * len(peers), group))
    for index in order or range(len(sizes)):
        received, waits = started[index]
        for wait in waits:
            wait()
        senders = torch.arange(len(peers)).repeat_interleave(sizes[index] * rank)
        assert torch.equal(received, (100.0 * sizes[index] + senders)[:, None].expand(-1, 3))


def any_order_and_size(rank):
    group = linked()
    with mock.patch.object(dist, "isend", side_effect=AssertionError), torch.inference_mode():
        swapped(rank, group, [5, 0, 3000, 1], [2, 0, 3, 1])
    for _ in range(50):
        swapped(rank, group, [4, 2])
        dist.barrier()
    assert max(len(link._own) for link in links_of[group].values()) <= 3 + 2  # They are reused.
    with mock.patch.object(all_to_all, "LARGEST_MESSAGE", 100):
        swapped(rank, group, [5, 9])  # Some go by gloo.
    memory, allocate = os.stat("/dev/shm").st_dev, os.posix_fallocate

    def with_full_memory(file, *span):
        if os.fstat(file).st_dev == memory:
            raise OSError("No space left on device")
        allocate(file, *span)

    with mock.patch.object(os, "posix_fallocate", with_full_memory):
        swapped(rank, group, [10**5])


def test_messages_arrive_in_any_order_and_size():
    run_ranks(3, any_order_and_size)


def not_linked(rank):
    elsewhere = mock.patch.object(socket.socket, "connect", side_effect=ConnectionRefusedError)
    small = mock.patch("shutil.disk_usage", return_value=mock.Mock(free=2**26))
    other_user = mock.patch("os.geteuid", return_value=os.geteuid() + 1)
    for reason in (mock.patch.dict(os.environ, {SWITCH: "0"}), elsewhere, small, other_user):
        with reason if rank else mock.MagicMock():
            group = linked()
        assert links_of[group] == {}
        swapped(rank, group, [2])


def test_if_one_rank_cannot_all_use_gloo():
    run_ranks(2, not_linked)


def waiting(rank):
    link = links_of[linked(timeout=timedelta(seconds=1))][1 - rank]
    with shared_memory._new_file(8) as file:
        about = os.fstat(file.fileno())
    assert (about.st_nlink, about.st_mode & 0o777) == (0, 0o600)  # No name, and private.
    if rank:
        dist.barrier()
        link.send(torch.ones(9))
        if not os.fork():  # As a data loader's worker, it outlives the rank.
            time.sleep(3)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    late = link.receive(rows := torch.empty(9))
    before = time.thread_time()
    with pytest.raises(RuntimeError, match="Timed out after 0:00:01 waiting for rank 1"):
        late()
    assert time.thread_time() - before < 0.2  # It has slept.
    dist.barrier()
    time.sleep(0.3)
    late()  # Its sender is dead by now.
    assert torch.equal(rows, torch.ones(9))
    with pytest.raises(RuntimeError, match="Connection closed by rank 1"):
        link.receive(torch.empty(9))()


def test_a_wait_sleeps_times_out_and_notices_a_death():
    run_ranks(2, waiting, may_die=[1])


def train_on_gloo(*arguments):
    os.environ[SWITCH] = "0"
    return train(*arguments)


@pytest.mark.slow_except("2-options0")
@pytest.mark.parametrize(
    ("ranks", "options"),
    [(2, {"chunks": 2}), (4, {"two_level": True, "ranks_per_node": 2, "expert_slices": 2})],
)
def test_layouts_equal_one_process_without_it_too(ranks, options):
    check_layout(ranks, options, train_on_gloo)
