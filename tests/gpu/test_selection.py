"""Choosing a backend for a GPU that is only mocked."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import moe_backends
from moe_backends import registry
from moe_backends.cuda import CudaBackend
from moe_backends.records import FP8, widest_dtype
from moe_backends.rocm import RocmBackend
from moe_backends.triton import TritonBackend
from moe_backends.triton.products import Products
from moe_backends.triton.torch_products import GroupedMM, OnePerGroup
from moe_backends.xpu import XpuBackend, sycl
from moe_integrations import MoE, add_aux_loss, ops, routing_stats

GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _fresh_choices():
    yield
    registry.cached_select.cache_clear()


@pytest.fixture
def plug_in(monkeypatch):
    def plug_in(model):
        kind = "cuda" if isinstance(model, tuple) else "hip" if model.startswith("gfx") else "xpu"
        for name in ("cuda", "hip", "xpu"):
            monkeypatch.setattr(torch.version, name, "1" if name == kind else None)
        module = torch.xpu if kind == "xpu" else torch.cuda
        properties = SimpleNamespace(gcnArchName=model, has_fp64=model != "arc")
        monkeypatch.setattr(module, "is_available", lambda: True)
        monkeypatch.setattr(module, "get_device_capability", lambda _: model)
        monkeypatch.setattr(module, "get_device_properties", lambda _: properties)
        return torch.device("xpu" if kind == "xpu" else "cuda", 0)

    return plug_in


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("model", "family", "warp_size", "fp8", "products", "collectives"),
    [
        ((8, 0), CudaBackend, 32, None, Products, "NCCL"),
        ((8, 6), CudaBackend, 32, None, Products, "NCCL"),
        ((8, 9), CudaBackend, 32, FP8, Products, "NCCL"),
        ((9, 0), CudaBackend, 32, FP8, GroupedMM, "NCCL"),
        ((10, 0), CudaBackend, 32, FP8, GroupedMM, "NCCL"),
        ((12, 1), CudaBackend, 32, FP8, Products, "NCCL"),
        ("gfx90a:sramecc+:xnack-", RocmBackend, 64, None, Products, "RCCL"),
        ("gfx942:sramecc+:xnack-", RocmBackend, 64, torch.float8_e4m3fnuz, Products, "RCCL"),
        ("gfx950", RocmBackend, 64, FP8, Products, "RCCL"),
        ("gfx1201", RocmBackend, 32, None, Products, "RCCL"),
        ("max", XpuBackend, 16, None, OnePerGroup, "xccl"),
    ],
)
def test_each_gpu_gets_its_own_settings(
    plug_in, model, family, warp_size, fp8, products, collectives
):
    device = plug_in(model)
    assert moe_backends.select(device).name == family.name
    assert collectives in moe_backends.select(device).describe()
    arch = family().architecture(device)
    assert (arch.warp_size, arch.fp8) == (warp_size, fp8)

    def chosen(backend):
        backend.architecture = lambda _: arch
        return type(backend._products(torch.zeros(3), [torch.ones(2, 8, 8).bfloat16()], False))

    assert (chosen(family()), chosen(family(own_products=True))) == (products, Products)


def test_a_named_backend_that_cannot_run_says_what_to_install(plug_in, monkeypatch):
    plug_in((9, 0))
    for device, name, message in [
        (GPU, "rocm", "not built for ROCm; install a ROCm build"),
        (GPU, "xpu", "runs on xpu devices, not on cuda"),
        ("xpu", "xpu", "install an XPU build"),
        ("cpu", "cuda", "TRITON_INTERPRET=1"),
    ]:
        with pytest.raises(ValueError, match=f"backend '{name}' cannot run.*{message}"):
            moe_backends.select(device, name)
    monkeypatch.setitem(sys.modules, "triton.language", None)
    with pytest.raises(ValueError, match="Triton does not import.*install the Triton"):
        moe_backends.select(GPU, "cuda")
    with pytest.raises(ValueError, match="architecture is 'sm_1'"):
        CudaBackend(architecture="sm_1")


def test_an_old_gpu_gets_reference_and_one_warning(plug_in):
    plug_in((7, 5))
    with pytest.warns(UserWarning, match="slower 'reference'.*capability 7.5") as caught:
        assert [moe_backends.select(GPU).name for _ in range(2)] == ["reference"] * 2
    assert len(caught) == 1


def test_a_dtype_that_the_device_lacks_raises(plug_in, monkeypatch):
    arc = plug_in("arc")
    assert widest_dtype(arc) == torch.float32
    assert not XpuBackend().supports(arc, torch.float64)
    ampere = CudaBackend(architecture="sm_80")
    monkeypatch.setattr(ampere, "unavailable_reason", lambda _: None)
    monkeypatch.setitem(registry._backends, "cuda", ampere)
    monkeypatch.setattr("moe_backends.interface.widest_dtype", lambda _: torch.float32)
    with pytest.raises(TypeError, match="torch.float64, which cpu lacks"):
        MoE(4, 4, 2, backend="cuda").double()(torch.ones(2, 4).double())
    with pytest.raises(TypeError, match="no fp8 products on sm_80"):
        ops.GroupedLinear(1, 4, 4, fp8=True, backend="cuda")(torch.ones(2, 4), [2])


def test_xpu_packs_with_sycl_if_it_builds(monkeypatch):
    backend, on_xpu = XpuBackend(), SimpleNamespace(device=torch.device("xpu", 0))
    monkeypatch.setattr(sycl, "packer", lambda _: SimpleNamespace(pack_signs=lambda _: "sycl"))
    monkeypatch.setattr(TritonBackend, "pack_signs", lambda *_: "triton")
    assert [b.pack_signs(on_xpu) for b in (backend, backend.next_best())] == ["sycl", "triton"]
    monkeypatch.setattr(sycl, "packer", lambda _: None)
    assert backend.pack_signs(on_xpu) == "triton"


def test_the_statistics_do_without_fp64(monkeypatch):
    def step():
        torch.manual_seed(0)
        layer = MoE(8, 4, 4, z_weight=0.1)
        add_aux_loss(layer, layer(torch.randn(9, 8)).sum()).backward()
        return layer.last_call.sums.packed().dtype, (routing_stats(layer), layer.router.weight.grad)

    _, expected = step()
    monkeypatch.setattr("moe_integrations.routing.balance.widest_dtype", lambda _: torch.float32)
    dtype, actual = step()
    assert dtype == torch.float32
    torch.testing.assert_close(actual, expected, check_dtype=False, rtol=1e-5, atol=1e-6)


ON_A_BARE_MACHINE = """
import sys

missing = "numpy lightning hydra omegaconf rich safetensors tqdm torchmetrics transformers psutil"
sys.modules.update(dict.fromkeys(missing.split()))

import moe_backends, moe_integrations
from moe_backends.triton import kernels, launch

moe_backends.select("cpu")
assert not {"triton", "intel_extension_for_pytorch"} & set(sys.modules)
assert launch.why_no_triton() is None and kernels.products

from moe_recipes.bench.compare import QUICK_PEERS, Comparison
from tests.gpu.stages import conformance, timings

Comparison(["16,16,16,2,1"], ["bfloat16"], 1, "reference", peers=QUICK_PEERS).run()
"""


@pytest.mark.slow
def test_triton_loads_only_when_needed_and_the_hardware_tests_need_no_other_package():
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", ON_A_BARE_MACHINE], cwd=root, check=True)
