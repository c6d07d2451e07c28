"""The SYCL kernels on Intel's OpenCL CPU device. They need icpx, so .ci/sycl runs this file."""

import multiprocessing
import os
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import moe_backends
from moe_backends import conformance
from moe_backends.xpu import sycl
from tests.backends.packing import check_refusals
from tests.collectives.transcription import check_against_the_transcription
from tests.ranks import run_ranks

CPU = torch.device("cpu")


def load():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return sycl.packer(CPU)


@pytest.fixture
def backend():
    return load()


@pytest.mark.parametrize(
    "check", [c for c in conformance.checks() if c.name.startswith("packing")], ids=lambda c: c.name
)
def test_conformance(backend, check):
    check(backend, CPU)


def test_bad_arguments(backend):
    check_refusals(backend)


def all_reduce(rank):
    moe_backends.register(kernels := load())
    launched, launch = set(), kernels._launch
    kernels._launch = lambda name, *arguments: launched.add(name) or launch(name, *arguments)
    check_against_the_transcription(rank, 2, [0, 1, 7, 17, 1003])
    return launched


def test_a_whole_all_reduce_on_two_ranks(backend):
    multiprocessing.set_forkserver_preload([__name__])  # The frameworks take longer than the test.
    kernels = {"moe_compress_signs", "moe_feed_back", "moe_expand_signs"}
    assert run_ranks(2, all_reduce) == [kernels, kernels]
    assert len(list(Path(os.environ["XDG_CACHE_HOME"], "moe-integrations").iterdir())) == 1


def test_an_xpu_s_kernels_go_to_torch_s_current_queue(backend, monkeypatch):
    asked, stream = [], SimpleNamespace(sycl_queue=backend._cpu_queue.value)
    monkeypatch.setattr(torch.xpu, "current_stream", lambda device: asked.append(device) or stream)
    x, bits = torch.tensor([1.0, -1, 1]), torch.zeros(1, dtype=torch.uint8)
    sycl.SyclPacker(backend._library, "xpu")._launch("moe_pack_signs", x, 3, bits)
    backend._call("moe_wait", backend._cpu_queue)
    assert (asked, bits.item()) == ([CPU], 0b10100000)


def test_kernels_that_are_wrong_are_not_used(backend, monkeypatch):
    monkeypatch.setattr(sycl.SyclPacker, "feed_back", lambda *_: None)
    with pytest.warns(UserWarning, match="differ from those of the reference"):
        assert sycl.packer.__wrapped__(CPU) is None
