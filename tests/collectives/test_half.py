"""The half-precision all-reduce, alone and as DDP's hook."""

import math

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from moe_integrations.collectives import HalfHookState, half, half_all_reduce, half_hook
from moe_integrations.collectives.groups import from_every_rank
from tests.ranks import run_ranks
from tests.traffic import traffic


def tensors_of(rank):
    torch.manual_seed(rank)
    small = [torch.randn(()), torch.randn(0), torch.randn(7).double(), torch.randn(3, 5).T]
    return [*small, torch.randn(50, 4), torch.randn(30, 7).T.requires_grad_()]


def means(rank, size):
    half._PIECE = 150
    for dtype, clip, background in [(torch.float16, None, False), (torch.bfloat16, 0.5, True)]:
        every = [[t.clamp(-(clip or 9), clip or 9) for t in tensors_of(r)] for r in range(size)]
        own = tensors_of(rank)
        with traffic() as sent:
            pending = half_all_reduce(own, None, dtype, clip, fuse_below=100, background=background)
            if background:
                pending.wait()
        expected = [torch.stack(copies).mean(0) for copies in zip(*every, strict=True)]
        assert_close(own, expected, rtol=0, atol=2 * torch.finfo(dtype).eps)
        assert_close(own, from_every_rank(own, None)[0], rtol=0, atol=0)
        assert (sent.calls, sent.bytes) == ((5, 2 * 433) if size > 1 else (0, 0))

    for values in ([65504] * 3, [1e5, 0, 0], [1e6, -1e6, 3], [math.inf, 0, 0]):
        half_all_reduce(tensor := torch.tensor([float(values[rank])]))
        assert tensor.item() == pytest.approx(sum(values[:size]) / size, rel=1e-3)
    half_all_reduce(tensor := torch.tensor([65504, -65504], dtype=torch.float16))
    assert_close(tensor, tensor.new_tensor([65504, -65504]))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_means_calls_bytes_and_range(size):
    run_ranks(size, means, size)


def hooked(rank):
    model = nn.Sequential(*(nn.Linear(20, 20) for _ in range(3)))
    rows = torch.randn(2, 5, 20)
    expected = torch.autograd.grad(model(rows).sum() / 2, list(model.parameters()))
    ddp = DistributedDataParallel(model, bucket_cap_mb=0.001)
    ddp.register_comm_hook(HalfHookState(), half_hook)
    for scale in (1, 1, 2**16, 1):  # DDP makes its buckets anew after the first step.
        model.zero_grad()
        with traffic() as sent:
            (scale * ddp(rows[rank]).sum()).backward()
        assert_close([p.grad / scale for p in model.parameters()], expected, rtol=2e-3, atol=5e-3)
    assert (sent.calls, sent.bytes) == (3, 2 * 3 * 420)


def test_as_a_hook_of_ddp():
    run_ranks(2, hooked)


def test_bad_input():
    calls = {
        "dtype is torch.float32": lambda: half_all_reduce([], dtype=torch.float32),
        "clip_value is -1": lambda: HalfHookState(clip_value=-1),
        r"tensors\[1\] is a NoneType": lambda: half_all_reduce([torch.ones(1), None]),
        "torch.int64": lambda: half_all_reduce(torch.arange(3)),
        "sparse": lambda: half_all_reduce(torch.ones(3).to_sparse()),
    }
    for message, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
