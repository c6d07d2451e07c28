"""Nothing reads from the device. A fake tensor has no values, and refuses a stray CPU tensor."""

import pytest
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

import moe_backends
from moe_backends import Backend, samples
from moe_backends.cuda import CudaBackend
from moe_backends.interface import OPERATORS
from moe_backends.records import FP8
from moe_backends.triton import launch
from moe_backends.xpu import XpuBackend
from moe_integrations import MoE, add_aux_loss, routing_stats
from moe_integrations.routing import ExpertChoice, GroupLimited, Router

META = torch.device("meta")  # torch's CPU build cannot run backward on a fake GPU.
BACKENDS = {name: moe_backends.registered()[name] for name in ("cuda", "rocm", "xpu-triton")}
BACKENDS["cuda on grouped_mm"] = CudaBackend(architecture="sm_90")


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    def run(kernel, programs, arguments, options):
        assert {a.device for a in arguments if isinstance(a, Tensor)} == {META}
        assert isinstance(programs, int)
        launched.append(kernel.__name__)

    launched = []
    monkeypatch.setattr(launch, "run", run)
    return launched


def layouts(result):
    return [(t.shape, t.dtype) for t in tree_leaves(result) if isinstance(t, Tensor)]


def on_fake_tensors(backend, operator, call):
    with FakeTensorMode():
        fake = tree_map_only(
            Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device=META), call
        )
        return getattr(backend, operator)(*fake)


@pytest.mark.slow_except("cuda")
@pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)
def test_each_operator(backend, launches):
    for operator in OPERATORS:
        if operator == "grouped_mm_fp8" and not backend.supports(META, FP8):
            continue
        for call in samples.calls(operator, torch.bfloat16):
            result = on_fake_tensors(backend, operator, call)
            assert layouts(result) == layouts(getattr(Backend(), operator)(*call)), operator
            assert all(t.device == META for t in tree_leaves(result) if isinstance(t, Tensor))
    assert ("hidden_layer" in launches) != (backend is BACKENDS["cuda on grouped_mm"])


def test_a_product_for_each_expert_does_wait():
    (call,) = samples.calls("grouped_mm", torch.bfloat16)
    with pytest.raises(DataDependentOutputException):
        on_fake_tensors(XpuBackend(architecture="xe"), "grouped_mm", call)


SETTINGS = {
    "default": dict,
    "everything": lambda: {
        "router": Router(16, 4, scores="sigmoid", choice=GroupLimited(2, 1), bias_rate=0.05),
        "capacity_factor": 0.8,
        "seat_by": "score",
        "balance_scope": "step",
        "z_weight": 0.1,
        "bias": True,
        "shared_hidden_dim": 8,
        "shared_gate": True,
    },
    "unfused": lambda: {
        "router": Router(16, 4, choice=ExpertChoice()),
        "activation": torch.tanh,
        "weigh_input": True,
        "balance_scope": "sequence",
    },
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_layer(setting):
    with META:
        layer = MoE(16, 8, 4, backend="cuda", **SETTINGS[setting]())
    with FakeTensorMode() as mode:
        state = {name: mode.from_tensor(t) for name, t in layer.state_dict(keep_vars=True).items()}
        x = torch.empty(2, 9, 16, device=META, requires_grad=True)
        y = torch.func.functional_call(layer, state, (x, x[..., 0] > 0))
        add_aux_loss(layer, y.sum()).backward()
        grads = [t.grad for t in (x, *state.values()) if t.requires_grad]
        assert {t.device for t in tree_leaves([grads, routing_stats(layer)])} == {META}
