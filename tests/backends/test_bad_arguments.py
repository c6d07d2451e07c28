"""Nothing that would take a kernel out of bounds gets past the checks."""

import pytest
import torch

from moe_backends import GateGradients, GateRule, MLPParameters, Plan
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


def test_a_bad_plan_in_fp16_whose_products_are_torch_s(backend):
    x, plan = GOOD["x"].half(), PLAN._replace(order=torch.tensor([0, 1, 2, 4]))
    parameters = MLPParameters(PARAMETERS.w_in.half(), PARAMETERS.w_out.half())
    arguments = x, GOOD["weights"], plan, parameters, "swiglu"
    with pytest.raises(ValueError, match="order holds 4"):
        backend.expert_mlp(*arguments)
    with pytest.raises(ValueError, match="order holds 4"):
        backend.expert_mlp_backward(x, x.new_ones(4, 6), *arguments, [True] * 6)


def test_other_operators(backend):
    ones, offsets = torch.ones, torch.tensor([0, 2])
    calls = {
        "ids holds 2": lambda: backend.sort(torch.tensor([[2]]), 2, 1),
        "ids holds -2": lambda: backend.sort(torch.tensor([[-2]]), 2, 1),
        "live ids holds 2": lambda: backend.sort(torch.tensor([[0, 1]]), 2, 1),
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
