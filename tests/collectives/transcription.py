"""The 1-bit all-reduce written out in one process, and the comparison with it."""

import math

import torch
from torch.testing import assert_close

from moe_integrations.collectives import OneBitAllReduce
from moe_integrations.collectives.groups import from_every_rank


def signed(a):
    return torch.where(a >= 0, 1, -1) * a.square().mean().sqrt()


class Transcription:
    """All workers and servers, in fp64."""

    def __init__(self):
        self.worker = self.server = 0

    def __call__(self, tensors):
        """[W, n] -> [n]"""
        size, numel = tensors.shape
        if size == 1 or numel == 0:
            return tensors[0]
        a = tensors.double() + self.worker
        sent = torch.stack([signed(row) for row in a])
        b = sent.mean(0) + self.server
        result = torch.cat([signed(chunk) for chunk in b.split(8 * math.ceil(numel / 8 / size))])
        self.worker, self.server = a - sent, b - result
        return result


def inputs(step, size, numel):
    return torch.randn(size, numel, generator=torch.Generator().manual_seed(step)) + 0.1


def pending(states):
    workers = torch.stack([state["worker_error"] for state in states])
    return workers.mean(0) + torch.cat([state["server_error"] for state in states])


def check_against_the_transcription(rank, size, lengths, group=None):
    for numel in lengths:
        reducer, expected, owed = OneBitAllReduce(numel, group), Transcription(), 0
        for step in range(5):
            tensors = inputs(step, size, numel) * (step != 0)  # All zeros too.
            result = reducer(own := tensors[rank].clone())
            assert torch.equal(own, tensors[rank])
            assert_close(result, expected(tensors).float())
            assert all(torch.equal(result, theirs) for theirs in from_every_rank(result, group))
            owed += tensors.mean(0) - result
        assert_close(pending(from_every_rank(reducer.state_dict(), group)), owed)
