"""The 1-bit all-reduce, against its formulas in one process."""

import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import moe_backends
from moe_integrations.collectives import OneBitAllReduce, half_all_reduce
from tests.collectives.transcription import (
    check_against_the_transcription,
    inputs,
    pending,
)
from tests.ranks import run_ranks
from tests.traffic import traffic


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_results_and_the_conservation_identity(size):
    run_ranks(size, check_against_the_transcription, size, [0, 1, 7, 8 * size + 1, 1003])


def in_groups(rank):
    groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    check_against_the_transcription(rank // 2, 2, [40 + rank % 2], groups[rank % 2])
    for collective, first in [(OneBitAllReduce, 1), (half_all_reduce, torch.ones(1))]:
        with pytest.raises(ValueError, match="group does not hold this rank"):
            collective(first, groups[1 - rank % 2])


def test_any_group():
    run_ranks(4, in_groups)


def overflow(rank, size):
    reducer = OneBitAllReduce(9)  # The third rank serves no element.
    reducer(torch.randn(9))
    reducer.worker_error += 1
    before = reducer.state_dict()
    for bad in (math.inf, math.nan):
        tensor = torch.randn(9)
        tensor[3] = bad if rank == size - 1 else 0
        assert not reducer(tensor).isfinite().any()
        assert_close(reducer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("size", [1, 3])
def test_an_overflow_reaches_all_ranks_and_no_error_buffer(size):
    run_ranks(size, overflow, size)


def resumed(rank, size, states, steps):
    reducer = OneBitAllReduce(50)
    if states:
        reducer.load_state_dict(states if len(states) != size or rank else states[rank])
    return [reducer(inputs(step, size, 50)[rank]) for step in steps], reducer.state_dict()


def test_state_resumes_exactly_and_at_another_size_loses_nothing():
    states = [state for _, state in run_ranks(2, resumed, 2, None, range(2))]
    straight = run_ranks(2, resumed, 2, None, range(4))[0][0][2:]
    assert_close(run_ranks(2, resumed, 2, states, range(2, 4))[0][0], straight, rtol=0, atol=0)
    assert_close(
        pending([state for _, state in run_ranks(3, resumed, 3, states, [])]), pending(states)
    )
    (result,), left = resumed(0, 1, states, [0])
    assert_close(result, inputs(0, 1, 50)[0] + pending(states))
    assert not pending([left]).any()
    with pytest.raises(ValueError, match="a list of every rank's"):
        OneBitAllReduce(50).load_state_dict(states[0])


class NumpyPacking(moe_backends.Backend):
    name, device_type, calls = "numpy", "cpu", set()

    def pack_signs(self, x):
        self.calls.add("pack")
        return torch.from_numpy(np.packbits(x.numpy() >= 0))

    def unpack_signs(self, bits, n):
        self.calls.add("unpack")
        return torch.from_numpy(np.unpackbits(bits.numpy(), count=n)).float() * 2 - 1


def with_own_packing(rank):
    moe_backends.register(NumpyPacking())
    check_against_the_transcription(rank, 2, [1, 77])
    assert NumpyPacking.calls == {"pack", "unpack"}


def test_a_backend_with_only_the_two_packing_methods_is_used():
    run_ranks(2, with_own_packing)


def usage(rank):
    tensor = inputs(0, 2, 2**14)[rank].view(128, 128)
    for like in (tensor.T, tensor.bfloat16(), tensor.double(), tensor.clone().requires_grad_()):
        expected = OneBitAllReduce(2**14)(like.float().flatten()).view(128, 128).to(like.dtype)
        with torch.inference_mode():
            assert torch.equal(OneBitAllReduce(2**14)(like), expected)
        assert OneBitAllReduce(2**14)(copy := like.detach().clone(), out=copy) is copy
        assert torch.equal(copy, expected)

    (reducer := OneBitAllReduce(2**14))(tensor)
    with traffic() as sent:
        reducer(tensor)
    assert (sent.calls, sent.bytes) == (4, 2 * (2**14 // 16 + 4))
    if rank == 0:  # Alone, so a collective would hang.
        with pytest.raises(ValueError, match="tensor has 3 elements.*needs 4"):
            OneBitAllReduce(4)(torch.ones(3))
        for bad in (torch.ones(4).to_sparse(), torch.ones(4).long(), [1.0] * 4):
            with pytest.raises(TypeError, match="tensor is"):
                OneBitAllReduce(4)(bad)
    with pytest.raises(ValueError, match="disagree on numel"):
        OneBitAllReduce(4 + rank)(torch.ones(4 + rank))


def test_shapes_dtypes_bytes_and_bad_input():
    run_ranks(2, usage)


def test_a_result_that_is_written_past_the_caches_starts_and_ends_anywhere():
    width = 2**18 + 1
    bits, scales = torch.randint(256, (2, 2, width), dtype=torch.uint8), torch.rand(2, 2)
    signs = torch.from_numpy(np.unpackbits(bits.numpy(), axis=2)) * 2.0 - 1
    expected = (signs * scales[..., None]).sum(0).flatten()
    out = torch.full((16 * width,), 7.0)
    moe_backends.select(out.device, "cpu").expand_signs(bits, scales, out[1:-3])
    assert torch.equal(out[1:-3], expected[:-4])
    assert out[[0, -3, -2, -1]].tolist() == [7] * 4
