"""Nothing that would take a kernel out of bounds gets past the checks."""

from unittest.mock import Mock

import pytest
import torch

from moe_backends import Backend, GateGradients, GateRule, MLPParameters, Plan, checks, reference
from moe_backends.cpu import CpuBackend
from moe_backends.interface import OPERATORS
from tests.backends.packing import check_refusals

PLAN = Plan(torch.arange(4), torch.tensor([0, 1, 4]), 2, 2)
PARAMETERS = MLPParameters(torch.ones(2, 6, 5), torch.ones(2, 5, 3))
GOOD = {
    "x": torch.ones(2, 5),
    "weights": torch.ones(2, 2),
    "plan": PLAN,
    "parameters": PARAMETERS,
    "activation": "swiglu",
}
BAD = [
    ({"x": torch.ones(3, 5)}, "x has shape"),
    ({"x": torch.ones(2, 4)}, "w_in has shape"),
    ({"weights": torch.ones(2, 1)}, "weights has shape"),
    ({"weights": torch.ones(2, 2).bfloat16()}, "weights has dtype"),
    ({"activation": "relu"}, "w_in has shape"),
    ({"activation": "tanh"}, "activation is 'tanh'"),
    ({"plan": PLAN._replace(order=torch.tensor([0, 1, 2, 4]))}, "order holds 4"),
    ({"plan": PLAN._replace(order=torch.tensor([0, 1, 2, -1]))}, "order holds -1"),
    ({"plan": PLAN._replace(order=PLAN.order.int())}, "order has dtype"),
    ({"plan": PLAN._replace(offsets=torch.tensor([0, 1, 5]))}, "offsets holds 5"),
    ({"plan": PLAN._replace(offsets=torch.tensor([0, 3, 2]))}, "holds -1"),
    ({"plan": PLAN._replace(offsets=torch.tensor([1, 2, 3]))}, r"offsets\[0\] holds 1"),
    ({"plan": PLAN._replace(offsets=torch.tensor([0, 4]))}, "offsets has shape"),
    ({"parameters": PARAMETERS._replace(bias_in=torch.ones(2, 3))}, "bias_in has shape"),
    ({"parameters": PARAMETERS._replace(bias_out=torch.ones(1, 5))}, "bias_out has shape"),
    ({"parameters": PARAMETERS._replace(w_in=PARAMETERS.w_in.bfloat16())}, "w_in has dtype"),
    ({"parameters": PARAMETERS._replace(w_in=PARAMETERS.w_in.to("meta"))}, "w_in is on meta"),
]


@pytest.mark.parametrize(("change", "message"), BAD)
def test_expert_mlp(backend, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        backend.expert_mlp(**GOOD | change)
    with pytest.raises((ValueError, TypeError), match=message):
        backend.expert_mlp_backward(
            torch.ones(2, 5), torch.ones(4, 6), **GOOD | change, wanted=[True] * 6
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_a_bad_plan_where_the_products_are_torch_s(backend, dtype):
    x, plan = GOOD["x"].to(dtype), PLAN._replace(order=torch.tensor([0, 1, 2, 4]))
    parameters = MLPParameters(PARAMETERS.w_in.to(dtype), PARAMETERS.w_out.to(dtype))
    weights = GOOD["weights"].to(torch.promote_types(dtype, torch.float32))
    arguments = x, weights, plan, parameters, "swiglu"
    with pytest.raises(ValueError, match="order holds 4"):
        backend.expert_mlp(*arguments)
    with pytest.raises(ValueError, match="order holds 4"):
        backend.expert_mlp_backward(x, x.new_ones(4, 6), *arguments, [True] * 6)


def test_too_few_rows_for_the_live_ids(backend):
    with pytest.raises(ValueError, match="live ids holds 2"):
        backend.sort(torch.tensor([[0, 1]]), 2, 1)


def test_other_operators(backend):
    ones, offsets = torch.ones, torch.tensor([0, 2])
    calls = {
        "ids holds 2": lambda: backend.sort(torch.tensor([[2]]), 2, 1),
        "ids holds -2": lambda: backend.sort(torch.tensor([[-2]]), 2, 1),
        "rows is 3": lambda: backend.sort(torch.tensor([[0, 1]]), 2, 3),
        "k is 4": lambda: backend.top_k(ones(2, 3), 4),
        "k is 0": lambda: backend.gate(ones(2, 3), None, None, GateRule(0)),
        "mask has shape": lambda: backend.gate(ones(2, 3), ones(3).bool(), None, GateRule(1)),
        "grads.importance has shape": lambda: backend.gate_backward(
            GateGradients(importance=ones(2)), ones(2, 3), None, ones(2, 1).long(), GateRule(1)
        ),
        "ids holds 3": lambda: backend.seats(torch.tensor([[3]]), 2),
        "dy has shape .2, 3.": lambda: backend.glu_backward(ones(2, 3), ones(2, 4), None, 2, None),
        "rows has shape": lambda: backend.combine(ones(3, 5), PLAN),
        "w has shape": lambda: backend.grouped_mm(ones(2, 3), ones(1, 4, 5), offsets),
        "offsets holds 2": lambda: backend.grouped_mm(ones(1, 3), ones(1, 4, 3), offsets),
        "dy has shape": lambda: backend.grouped_weight_grad(ones(2, 3), ones(1, 3), offsets),
        "saved has shape": lambda: backend.expert_mlp_backward(
            ones(2, 5), ones(0, 6), **GOOD, wanted=[True] * 6
        ),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_packing(backend):
    check_refusals(backend)


@pytest.mark.parametrize("base", [Backend, CpuBackend])
@pytest.mark.parametrize("as_mixin", [False, True])
def test_a_user_s_operators_never_see_bad_arguments(base, as_mixin):
    def refuse(self, *arguments, **named):
        raise AssertionError("the operator ran")

    operators = dict.fromkeys(OPERATORS, refuse)
    bases = (type("Mixin", (), operators), base) if as_mixin else (base,)
    backend = type("Mine", bases, {} if as_mixin else operators)()
    for change, message in BAD:
        test_expert_mlp(backend, change, message)
    test_other_operators(backend)
    test_packing(backend)


def test_an_override_keeps_its_own_parameters():
    class Renamed(Backend):
        def top_k(self, values, count=1, *, flip=False):
            return super().top_k(-values if flip else values, count)

    class Static(Backend):
        top_k = staticmethod(reference.top_k)

    class Inheriting(Static):
        pass

    scores = torch.tensor([[1.0, 3.0, 2.0]])
    assert Renamed().top_k(scores).tolist() == [[1]]
    assert Renamed().top_k(count=2, values=scores, flip=True).tolist() == [[0, 2]]
    assert Static.top_k(scores, 1).tolist() == Inheriting().top_k(scores, k=1).tolist() == [[1]]
    for call in (lambda: Renamed().top_k(scores, count=4), lambda: Inheriting().top_k(scores, 4)):
        with pytest.raises(ValueError, match="k is 4"):
            call()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_call_through_super_is_checked_once(dtype, monkeypatch):
    class Mine(CpuBackend):
        def top_k(self, scores, k):
            return super().top_k(scores, k)

    monkeypatch.setattr(checks, "check_signature", spy := Mock(wraps=checks.check_signature))
    assert Mine().top_k(torch.tensor([[1.0, 3.0]], dtype=dtype), 1).tolist() == [[1]]
    assert spy.call_count == 1
