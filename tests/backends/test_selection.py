import shutil
import subprocess
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import moe_backends
from moe_backends import registry
from moe_backends.cpu import CpuBackend, library
from moe_integrations import MoE, add_aux_loss


def forget_choices():
    registry.cached_select.cache_clear()
    library.load.cache_clear()


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_backends", {"reference": moe_backends.Backend()})
    forget_choices()
    yield
    forget_choices()


def test_without_kernels_it_trains_on_reference_and_says_so_once(monkeypatch, tmp_path):
    monkeypatch.setattr(library, "_FOLDER", tmp_path)
    moe_backends.register(CpuBackend())
    layer = MoE(3, 5, 4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            add_aux_loss(layer, layer(torch.randn(6, 3)).sum()).backward()
    assert ["'reference'" in str(w.message) and "compiler" in str(w.message) for w in caught] == [
        True
    ]
    assert layer.experts.w_in.grad.any()
    with pytest.raises(ValueError, match="backend 'cpu' cannot run.*not compiled"):
        moe_backends.select("cpu", "cpu")


def pretend(monkeypatch, misses_matrix_instructions=False, **fits):
    """Each variant's fit, by name. One that is left out was not compiled."""

    def load(variant):
        if variant not in fits:
            raise FileNotFoundError(f"the {variant} kernels were not compiled")
        if fits[variant] == "LACKING":
            raise OSError(f"this processor lacks {variant}")
        return SimpleNamespace(
            moe_fit=lambda: library.Fit[fits[variant]],
            moe_misses_matrix_instructions=lambda: misses_matrix_instructions,
        )

    load.cache_clear = lambda: None
    monkeypatch.setattr(library, "load", load)


def test_kernels_that_run_but_are_slower_are_passed_over_in_silence(monkeypatch, recwarn):
    pretend(monkeypatch, amx="LACKING", avx512_bf16="SLOWER", avx512="GOOD")
    assert CpuBackend().variant == "avx512"
    assert CpuBackend("avx512_bf16").unavailable_reason(torch.device("cpu")) is None
    assert not recwarn


def test_amx_that_was_not_compiled_is_missed_aloud(monkeypatch):
    pretend(monkeypatch, True, avx512="GOOD")
    with pytest.warns(UserWarning, match="slower avx512 kernels, because the amx .* not compiled"):
        assert CpuBackend().describe() == "C++ kernels, avx512, with torch's large products in bf16"


@pytest.mark.parametrize(
    ("variant", "dtype", "rows", "by_torch"),
    [
        (None, torch.bfloat16, 256, True),
        (None, torch.bfloat16, 8, False),
        (None, torch.float32, 256, False),
        ("portable", torch.bfloat16, 256, False),
        ("portable", torch.float16, 8, True),
    ],
)
def test_large_products_go_to_torch_s_matrix_instructions(
    monkeypatch, variant, dtype, rows, by_torch
):
    if reason := library.why_unusable("portable"):
        pytest.skip(reason)
    monkeypatch.setattr(library, "best_variant", lambda: "portable")
    monkeypatch.setattr(library.load("portable"), "moe_misses_matrix_instructions", lambda: 1)
    moe_backends.register(CpuBackend(variant))
    layer = MoE(256, 256, 2, 1, dtype=dtype)
    with mock.patch.object(torch, "mm", wraps=torch.mm) as product:
        add_aux_loss(layer, layer(torch.randn(rows, 256, dtype=dtype)).sum()).backward()
    assert product.called == by_torch


@pytest.mark.slow
@pytest.mark.parametrize(("processor", "usable"), [("Nehalem", 1), ("Haswell", 2)])
def test_an_older_processor_can_ask_every_library_if_it_fits(processor, usable):
    paths = [next(library._FOLDER.glob(f"_kernels_{v}.*"), None) for v in library.VARIANTS]
    if not all(paths) or not shutil.which("qemu-x86_64"):
        pytest.skip("it needs qemu-x86_64, and the kernels of x86-64")
    ask = "import ctypes, sys; print(*(ctypes.CDLL(p).moe_fit() for p in sys.argv[1:]))"
    command = "qemu-x86_64", "-cpu", processor, sys.executable, "-S", "-c", ask, *paths
    fits = subprocess.run(command, capture_output=True, check=True).stdout.split()
    lacking = len(paths) - usable
    assert list(map(int, fits)) == [library.Fit.GOOD] * usable + [library.Fit.LACKING] * lacking


WITH_A_SMALL_SIGNAL_STACK = """
import ctypes, struct
stack = ctypes.create_string_buffer(4096)
assert not ctypes.CDLL(None).sigaltstack(struct.pack("PiN", ctypes.addressof(stack), 0, 4096), None)

import torch, moe_backends
backend, a = moe_backends.select("cpu"), torch.ones(64, 64).bfloat16()
print(backend.describe(), backend.linear(a, a).unique().tolist())
"""


@pytest.mark.slow
@pytest.mark.hardware
def test_where_linux_refuses_the_tiles_it_falls_back_and_says_so():
    if reason := library.why_unusable("amx"):
        pytest.skip(reason)
    command = sys.executable, "-c", WITH_A_SMALL_SIGNAL_STACK
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert run.stdout == "C++ kernels, avx512 [64.0]\n"
    assert run.stderr.count("Using the slower avx512 kernels, because the operating system") == 1


def test_a_subclass_s_packer_is_not_bypassed():
    class Zeros(CpuBackend):
        def pack_signs(self, x):
            return torch.zeros(1, dtype=torch.uint8)

    assert Zeros().compress_signs(torch.ones(8), torch.ones(8))[0].tolist() == [0]


def test_a_registered_backend_is_preferred_and_inherits_the_rest():
    class Last(moe_backends.Backend):
        name, device_type = "last", "cpu"

        def top_k(self, scores, k):
            return torch.full((len(scores), k), scores.shape[1] - 1)

    moe_backends.register(Last())
    assert MoE(3, 5, 4).router(torch.ones(1, 3), None, 1).ids.tolist() == [[3]]
    assert moe_backends.select("meta").name == "reference"
    with pytest.raises(ValueError, match="runs on cpu devices, not on meta"):
        moe_backends.select("meta", "last")
    with pytest.raises(ValueError, match="is taken"):
        moe_backends.register(Last())
    with pytest.raises(ValueError, match="backend is 'first'.*'last'"):
        moe_backends.select("cpu", "first")
