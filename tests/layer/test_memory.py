"""What the layer keeps, and how that grows. Sizes are exact, so they can be tested."""

import gc

import psutil
import pytest
import torch

from moe_integrations import MoE, add_aux_loss
from moe_recipes.bench.measure import peak_bytes, saved_bytes
from moe_recipes.bench.shapes import SHAPES

# MiB in fp32 and bf16 for the first product, the routing probabilities and the choice.
LEAST = {"coarse": (64, 32), "fine": (34, 18), "many": (41, 25)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", LEAST)
def test_backward_keeps_little_more_than_the_first_product(name, dtype):
    shape = SHAPES[name]
    layer = MoE(*shape[1:5], activation=shape.activation, dtype=dtype, device="meta")
    for parameter in layer.to_empty(device="cpu").parameters():
        parameter.detach().zero_()
    x = torch.randn(shape.tokens // 32, shape.model_dim, dtype=dtype, requires_grad=True)
    least = LEAST[name][dtype == torch.bfloat16] * 2**20 / 32
    assert 0.9 * least < saved_bytes(layer, x) <= 1.1 * least


def step_of(tokens, experts):
    layer, x = MoE(32, 16, experts), torch.randn(tokens, 32, requires_grad=True)

    def step():
        add_aux_loss(layer, layer(x).sum()).backward()
        layer.zero_grad()
        x.grad = None

    return step


@pytest.mark.parametrize("larger", [(5000, 8), (500, 80)], ids=["tokens", "experts"])
def test_ten_times_the_size_takes_at_most_ten_times_the_memory(larger):
    small, large = (
        peak_bytes(step_of(*sizes), torch.device("cpu")) for sizes in [(500, 8), larger]
    )
    assert small < large <= 10 * small


@pytest.mark.slow
def test_a_thousand_steps_leave_memory_flat():
    step, marks = step_of(64, 8), []
    for steps in (50, 1000):
        for _ in range(steps):
            step()
        gc.collect()
        marks.append((psutil.Process().memory_info().rss, len(gc.get_objects())))
    assert marks[1][0] - marks[0][0] < 2**21  # One leaked input a step would be 8 MiB.
    assert marks[1][1] - marks[0][1] < 100
