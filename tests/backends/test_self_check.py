"""An operator that is wrong, or does not compile, gives way. The CPU stands in for the device."""

import warnings
from collections import Counter

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import moe_backends
from moe_backends import Backend, KernelError, registry, samples, self_check
from moe_backends.interface import OPERATORS
from moe_integrations import MoE, add_aux_loss

CPU, SINGLE = torch.device("cpu"), torch.float32


class Checked(Backend):
    name, device_type, checks_itself = "checked", "cpu", True


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_backends", {"reference": Backend()})
    registry.cached_select.cache_clear()
    yield
    registry.cached_select.cache_clear()


def train(backend, dtype=SINGLE, **options):
    """The gradients after two calls, and the warnings."""
    torch.manual_seed(0)
    layer = MoE(6, 5, 4, backend=backend, dtype=dtype, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            add_aux_loss(layer, layer(torch.randn(7, 6, dtype=dtype)).sum()).backward()
    return [p.grad for p in layer.parameters()], [str(warning.message) for warning in caught]


def test_the_list_of_operators_is_whole():
    others = {"is_meant_for", "unavailable_reason", "supports", "fuses", "describe", "next_best"}
    methods = {name for name, f in vars(Backend).items() if callable(f) and name[0] != "_"}
    assert methods - others == set(OPERATORS)


def test_a_sound_backend_is_checked_once_and_leaves_no_trace(monkeypatch):
    checked, failure = Counter(), self_check.failure
    monkeypatch.setattr(
        self_check, "failure", lambda *a: checked.update([a[2].operator]) or failure(*a)
    )
    moe_backends.register(Checked())
    torch.testing.assert_close(train("auto")[0], train("reference")[0], rtol=0, atol=0)
    assert train("checked")[1] == []
    assert {"gate", "sort", "expert_mlp_backward"} <= set(checked)
    assert set(checked.values()) == {1}


@pytest.mark.parametrize("operator", OPERATORS)
def test_any_wrong_operator_is_noticed(operator):
    def wrong(*arguments):
        result = getattr(Backend(), operator)(*arguments)
        written = arguments[1 if operator == "feed_back" else -1] if result is None else result
        written = written if isinstance(written, torch.Tensor) else written[0]
        written.copy_(written.roll(1))
        return result

    backend, use = Checked(), self_check.Use(operator, torch.bfloat16)
    assert self_check.failure(backend, CPU, use) is None
    setattr(backend, operator, wrong)
    assert "differs" in self_check.failure(backend, CPU, use)


@pytest.mark.filterwarnings("error")
def test_letting_torch_round_to_tf32_is_no_fault_of_the_kernels():
    class RoundingToTF32(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), named=None):
            if operator == torch.ops.aten.mm.default and arguments[0].dtype == torch.float32:
                arguments = [(a.view(torch.int32) >> 13 << 13).view(a.dtype) for a in arguments]
            return operator(*arguments, **named or {})

    def exact(*arguments):
        doubles = tree_map_only(Tensor, lambda t: t.double() if t.dtype == SINGLE else t, arguments)
        return tree_map_only(Tensor, Tensor.float, getattr(Backend(), operator)(*doubles))

    for operator in ("grouped_mm", "grouped_weight_grad", "expert_mlp", "expert_mlp_backward"):
        setattr(backend := Checked(), operator, exact)
        with RoundingToTF32():
            assert self_check.failure(backend, CPU, self_check.Use(operator, SINGLE)) is None


def test_a_call_with_biases_is_checked_with_biases():
    """On some GPUs it runs other kernels altogether."""

    class Forgetful(Checked):
        def expert_mlp(self, x, weights, plan, parameters, *rest):
            return super().expert_mlp(x, weights, plan, parameters._replace(bias_out=None), *rest)

        def grouped_mm(self, a, w, offsets, bias=None):
            return super().grouped_mm(a, w, offsets)

    moe_backends.register(Forgetful())
    assert train("checked")[1] == []
    grads, (warning,) = train("checked", bias=True)
    torch.testing.assert_close(grads, train("reference", bias=True)[0])
    assert "expert_mlp of the backend 'reference'" in warning
    (call,) = samples.calls("grouped_mm", SINGLE, biased=True)
    with pytest.warns(UserWarning, match="grouped_mm of the backend 'reference'"):
        assert torch.equal(moe_backends.select(CPU).grouped_mm(*call), Backend().grouped_mm(*call))


def test_only_the_failed_operator_gives_way_to_the_next_best_with_one_warning():
    used = set()

    class Second(Backend):
        name = "second"

        def expert_mlp(self, x, *rest):
            used.add(("second", len(x)))
            return super().expert_mlp(x, *rest)

    class First(Checked):
        def next_best(self):
            return Second()

        def expert_mlp(self, *arguments):
            y, saved = super().expert_mlp(*arguments)
            return 1.1 * y, saved

        def sort(self, ids, *rest):
            used.add(("first", len(ids)))
            return super().sort(ids, *rest)

    moe_backends.register(First())
    grads, (warning,) = train("checked")
    torch.testing.assert_close(grads, train("reference")[0])
    assert "expert_mlp of the backend 'second'" in warning
    assert "differs from reference" in warning
    assert {("first", 7), ("second", 7)} <= used
    assert train("checked", torch.bfloat16)[1] == []


@pytest.mark.parametrize("fails_from", [0, 7], ids=["in the check", "on the user's shape"])
def test_a_kernel_that_does_not_compile_gives_way(fails_from):
    class Broken(Checked):
        def next_best(self):  # As with `cuda` and `cuda-triton`, the next has the same gate.
            return Backend() if self.name == "next" else type("Next", (Broken,), {"name": "next"})()

        def gate(self, logits, *rest):
            if fails_from in (0, len(logits)):
                raise KernelError("out of shared memory")
            return super().gate(logits, *rest)

    moe_backends.register(Broken())
    grads, (warning,) = train("auto")
    torch.testing.assert_close(grads, train("reference")[0])
    assert "gate of the backend 'reference'" in warning
    assert "out of shared memory" in warning


@pytest.mark.filterwarnings("error")
def test_bad_input_raises_and_nothing_gives_way():
    class WithoutDouble(Checked):
        def supports(self, device, dtype):
            return dtype != torch.float64

    moe_backends.register(WithoutDouble())
    backend = moe_backends.select("cpu")
    with pytest.raises(ValueError, match="k is 4"):
        backend.top_k(torch.ones(2, 3), 4)
    with pytest.raises(ValueError, match="is on meta"):
        backend.top_k(torch.ones(2, 3, device="meta"), 1)
    with pytest.raises(TypeError, match="float64, which cpu lacks"):
        backend.top_k(torch.ones(2, 3).double(), 1)
