"""An operator that is wrong, or does not compile, gives way. The CPU stands in for the device."""

import warnings
from collections import Counter

import pytest
import torch

import moe_backends
from moe_backends import Backend, KernelError, registry, self_check
from moe_backends.interface import OPERATORS
from moe_integrations import MoE, add_aux_loss


class Checked(Backend):
    name, device_type, checks_itself = "checked", "cpu", True


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_backends", {"reference": Backend()})
    registry._select.cache_clear()
    yield
    registry._select.cache_clear()


def train(backend, dtype=torch.float32):
    """The gradients after two calls, and the warnings."""
    torch.manual_seed(0)
    layer = MoE(6, 5, 4, backend=backend, dtype=dtype)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            add_aux_loss(layer, layer(torch.randn(7, 6, dtype=dtype)).sum()).backward()
    return [p.grad for p in layer.parameters()], [str(warning.message) for warning in caught]


def test_the_list_of_operators_is_whole():
    others = {"is_meant_for", "unavailable_reason", "supports", "describe", "next_best"}
    methods = {name for name, f in vars(Backend).items() if callable(f) and name[0] != "_"}
    assert methods - others == set(OPERATORS)


def test_a_sound_backend_is_checked_once_and_leaves_no_trace(monkeypatch):
    checked, failure = Counter(), self_check.failure
    monkeypatch.setattr(self_check, "failure", lambda *a: checked.update([a[2]]) or failure(*a))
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

    backend, cpu = Checked(), torch.device("cpu")
    assert self_check.failure(backend, cpu, operator, torch.bfloat16, "swiglu") is None
    setattr(backend, operator, wrong)
    assert "differs" in self_check.failure(backend, cpu, operator, torch.bfloat16, "swiglu")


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
