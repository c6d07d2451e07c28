"""Every kernel compiles for eight GPUs, with the arguments and tiles of a real launch."""

import pkgutil
import re

import pytest
import torch
import triton

from moe_backends import Backend, GateGradients, GateRule, MLPParameters, samples
from moe_backends.conformance import experts
from moe_backends.cuda import CudaBackend
from moe_backends.interface import OPERATORS
from moe_backends.records import FP8
from moe_backends.rocm import RocmBackend
from moe_backends.triton import kernels
from moe_backends.triton.products import Rows
from moe_backends.triton.torch_products import GroupedMM
from tests.gpu.compiler import assembly, compiling_for, pipeline_depths, spilled
from tests.gpu.models import META, MIXTRAL, QWEN

# The matrix instruction, and the vendor's limit on one program's shared memory in KiB.
TARGETS = {
    "sm_80": ("mma.sync", 163),
    "sm_90": ("wgmma.mma_async", 227),
    "sm_100": ("tcgen05.mma", 227),
    "sm_120": ("mma.sync", 99),
    "gfx90a": ("v_mfma", 64),
    "gfx942": ("v_mfma", 64),
    "gfx950": ("v_mfma", 160),
    "gfx1100": ("v_wmma", 64),
}
# How many slabs of each operand a product holds in shared memory. Ampere and AMD have one more in
# registers, and a second in AMD's 64 KiB would leave room for only one program on a compute unit.
PIPELINES = {"sm_80": 3, "sm_90": 4, "sm_100": 4, "gfx942": 1}
PRODUCTS = ["grouped_weight_grad", "expert_mlp", "expert_mlp_backward"]


def backend_for(target):
    family = CudaBackend if target.startswith("sm_") else RocmBackend
    return family(own_products=True, architecture=target)


def compiled(target, operators, dtype, *options):
    backend = backend_for(target)
    with compiling_for(backend.architectures[target]) as found:
        for operator in operators:
            if operator != "grouped_mm_fp8" or backend.supports(torch.device("cpu"), FP8):
                for call in samples.calls(operator, dtype, *options):
                    getattr(backend, operator)(*call)
    return list(found)


def assert_sound(target, found, tf32=False):
    instruction, shared_kib = TARGETS[target]
    assert found
    for kernel, arguments, options, binary in found:
        name, code, source = kernel.__name__, assembly(binary), binary.asm["ttir"]
        assert binary.metadata.shared <= 1024 * shared_kib, name
        assert spilled(binary) == 0, name
        assert "tt.atomic" not in source, name
        assert not re.search(r"arith\.muli .*i32", source), f"{name} may overflow an index"
        if "DEPTH" not in options:
            continue
        if arguments[0].dtype == torch.float32:
            assert bool(re.search(r"[.:]tf32|_xf32", code)) == tf32, name
        elif options["ROWS"] == 16 and target.startswith("sm_"):
            assert "mma.sync" in code, name  # The newer instructions take 64 rows or more.
        else:
            assert instruction in code, name


def entry_points():
    """The kernels that no other kernel calls."""
    modules = [getattr(kernels, module.name) for module in pkgutil.iter_modules(kernels.__path__)]
    every = {f for m in modules for f in vars(m).values() if isinstance(f, triton.JITFunction)}
    return {
        f for f in every if not any(re.search(rf"(?<!def )\b{f.__name__}\(", g.src) for g in every)
    }


@pytest.mark.slow_except("sm_90")
@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_in_bf16(target):
    found = compiled(target, OPERATORS, torch.bfloat16)
    arch = backend_for(target).architectures[target]
    with compiling_for(arch) as round_torch:
        rows = Rows(torch.empty(32, 16, dtype=torch.bfloat16, device=META))
        GroupedMM(arch, torch.arange(3, device=META)).weight_gradient(rows, rows)
    found += round_torch
    assert {launch.kernel for launch in found} == entry_points()
    assert_sound(target, found)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_the_products_in_fp32(target):
    assert_sound(target, compiled(target, PRODUCTS, torch.float32))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "sm_120", "gfx942"])
def test_fp32_products_are_in_tf32_if_torchs_are(target, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    assert_sound(target, compiled(target, PRODUCTS, torch.float32), tf32=True)


@pytest.mark.slow
@pytest.mark.parametrize("target", PIPELINES)
def test_the_products_of_real_models(target):
    backend = backend_for(target)
    with compiling_for(backend.architectures[target]) as found:
        for model in (QWEN, MIXTRAL):
            model.step(backend)
        rows = torch.empty(8192, 2048, dtype=torch.bfloat16, device=META)
        backend.grouped_weight_grad(rows, rows, torch.arange(9, device=META))  # With no gather.
    products = [launch for launch in found if "DEPTH" in launch.options]
    names = {launch.kernel.__name__ for launch in products}
    assert names == {"product", "hidden_layer", "hidden_layer_backward", "weight_gradient"}
    assert_sound(target, products)
    for kernel, _, _, binary in products:
        name = kernel.__name__
        operands = 3 if name == "hidden_layer" else 2  # The gate has weights of its own.
        assert pipeline_depths(binary) == [PIPELINES[target]] * operands, name
        described = target in ("sm_90", "sm_100") and name != "weight_gradient"
        assert ("cp.async.bulk.tensor" in assembly(binary)) == described, name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "dtype", "activation", "biased"),
    [
        ("sm_80", torch.float16, "geglu", False),
        ("sm_90", torch.bfloat16, "relu", True),  # With biases, ours are the default here too.
        ("gfx942", torch.float16, "clamped_swiglu", False),
        ("sm_90", torch.bfloat16, experts.INTERLEAVED, True),
        ("gfx942", torch.bfloat16, experts.INTERLEAVED, True),
        ("sm_80", torch.bfloat16, "gelu_tanh(gated, output_limit=7)", False),
        ("gfx90a", torch.bfloat16, "relu2", False),
    ],
    ids=str,
)
def test_other_activations_biases_and_fp16(target, dtype, activation, biased):
    assert_sound(target, compiled(target, PRODUCTS[1:], dtype, activation, biased))


@pytest.mark.slow
def test_options_and_sizes_of_one():
    """Triton turns a 1 into a constant, which the interpreter does not."""
    backend, one, rule = backend_for("sm_90"), torch.ones(1, 1), GateRule(1, sigmoid=True)
    case = experts.Case(1, 1, 1, 1, 1, 1)
    x, weights, *parameters = experts.solved(case, torch.bfloat16).inputs
    plan = Backend().sort(one.long() - 1, 1, 1)
    arguments = x, weights, plan, MLPParameters(*parameters), "swiglu"
    with compiling_for(backend.architectures["sm_90"]) as found:
        backend.gate(one, one[0].bool(), one[0], rule)
        grads = GateGradients(one, one, one[0], one[0, 0])
        backend.gate_backward(grads, one, one[0].bool(), one.long(), rule)
        _, saved = backend.expert_mlp(*arguments)
        backend.expert_mlp_backward(x, saved, *arguments, [False] * 2 + [True] + [False] * 3)
        backend.glu_backward(x, saved, None, 1, None)
        backend.dequantize_rows(*backend.quantize_rows(x), torch.bfloat16)
        backend.unpack_signs(backend.pack_signs(one), 1)
    assert {"gate", "hidden_layer_backward", "expand_signs"} <= {f.kernel.__name__ for f in found}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "dtype", "format"),
    [
        ("sm_80", torch.float16, "fp8"),
        ("sm_90", torch.float32, "int8"),
        ("gfx942", torch.bfloat16, "fp8"),
    ],
    ids=str,
)
def test_codes_of_eight_bits(target, dtype, format):
    assert_sound(target, compiled(target, ["quantized_mm"], dtype, "swiglu", True, format))
