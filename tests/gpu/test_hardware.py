"""On a real GPU. `.ci/gpu` runs this file with nothing but torch, Triton and pytest."""

import copy

import pytest
import torch

import moe_backends
from moe_backends import conformance, self_check
from moe_backends.conformance import experts
from moe_backends.conformance.guards import Guarded
from moe_backends.conformance.oracle import assert_near
from moe_backends.interface import OPERATORS
from moe_backends.records import FP8
from moe_integrations import MoE, add_aux_loss
from moe_recipes.bench.compare import QUICK_PEERS, Comparison
from moe_recipes.bench.shapes import SHAPES

DEVICE = torch.accelerator.current_accelerator(check_available=True)
NAMES = [
    name
    for name, backend in moe_backends.registered().items()
    if DEVICE and backend.checks_itself and backend.is_meant_for(DEVICE)
]

pytestmark = [
    pytest.mark.hardware,
    pytest.mark.skipif(not NAMES, reason="there is no GPU"),
    pytest.mark.filterwarnings("error:Using"),  # Nothing may give way.
]


@pytest.fixture(params=NAMES or ["none"])
def backend(request):
    return moe_backends.registered()[request.param]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_conformance_and_the_self_check(backend, dtype):
    assert {name: why for name, why in conformance.run(backend, DEVICE, [dtype]) if why} == {}
    for operator in OPERATORS:
        if operator != "grouped_mm_fp8" or backend.supports(DEVICE, FP8):
            assert self_check.failure(backend, DEVICE, self_check.Use(operator, dtype)) is None


def test_many_programs_give_the_same_bits_every_time(backend):
    case, guarded = experts.Case(700, 256, 144, 272, 6, 2, bias=False), Guarded(backend, DEVICE)
    first = experts.check_case(guarded, case, torch.bfloat16)
    for _ in range(5):
        again = experts.results(guarded, case, experts.solved(case, torch.bfloat16))
        torch.testing.assert_close(again, first, rtol=0, atol=0)


def step(layer, x):
    y = layer(x)
    loss = add_aux_loss(layer, y.float().square().sum())
    return [y, *torch.autograd.grad(loss, [x, *layer.parameters()])]


def test_the_layer_equals_the_cpu_s(backend):
    torch.manual_seed(0)
    layer, x = MoE(64, 48, 8, capacity_factor=1.0, backend="reference"), torch.randn(300, 64)
    moved = MoE(64, 48, 8, capacity_factor=1.0, backend=backend.name, device=DEVICE)
    moved.load_state_dict(layer.state_dict())
    found = step(moved, x.to(DEVICE, copy=True).requires_grad_())
    for actual, expected in zip(found, step(layer, x.requires_grad_()), strict=True):
        assert_near(actual.cpu(), expected, 1e-4)


def test_a_step_in_a_cuda_graph(backend):
    if DEVICE.type != "cuda":
        pytest.skip("CUDA graphs are for CUDA and ROCm")
    layer = MoE(64, 48, 8, backend=backend.name, device=DEVICE, dtype=torch.bfloat16)
    x = torch.randn(300, 64, device=DEVICE, dtype=torch.bfloat16)
    step(eager := copy.deepcopy(layer), x.clone().requires_grad_())  # Checks and compiles.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step(layer, x.requires_grad_())
    x.detach().normal_()
    graph.replay()
    torch.testing.assert_close(captured, step(eager, x.detach().clone().requires_grad_()))


def test_rows_past_two_to_the_31_elements(backend):
    if torch.get_device_module(DEVICE).get_device_properties(DEVICE).total_memory < 16 * 2**30:
        pytest.skip("it takes 9 GiB")
    a = torch.randn(2**31 // 256 + 300, 256, device=DEVICE, dtype=torch.float16)
    w = torch.randn(2, 256, 256, device=DEVICE, dtype=torch.float16)
    y = backend.grouped_mm(a, w, torch.tensor([0, len(a) - 200, len(a)], device=DEVICE))
    assert_near(y[-200:], a[-200:].float() @ w[1].float().T, 2**-9)


def test_benchmark(backend, capsys):
    """It raises if a peer's output differs."""
    with capsys.disabled():
        print(f"\n{torch.get_device_module(DEVICE).get_device_name()}, torch {torch.__version__}")
        Comparison(list(SHAPES), ["bfloat16"], 20, backend.name, peers=QUICK_PEERS).run()
