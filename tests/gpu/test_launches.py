"""How many launches a step takes. A kernel of ours is one, and so is an operator of torch's."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from moe_backends import Plan, registry
from moe_backends.cuda import CudaBackend
from moe_backends.triton import launch
from moe_integrations import MoE, Routing, add_aux_loss, ops
from moe_integrations.ops import library
from tests.gpu.models import META, QWEN


class Hopper(CudaBackend):
    name, checks_itself = "hopper", False

    def unavailable_reason(self, device):
        return None


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if not (operator.is_view or "empty" in name or name == "_unsafe_view"):
            self.names.append(name)
        return operator(*args, **kwargs or {})


@pytest.fixture
def launches(monkeypatch):
    counter = Launches()
    monkeypatch.setattr(launch, "run", lambda kernel, *_: counter.names.append(kernel.__name__))
    monkeypatch.setattr(library, "is_observed", lambda _: False)  # It would hide what is inside.
    return counter


@pytest.fixture(params=[False, True], ids=["default", "own_products"])
def layer(request, monkeypatch):
    backend = Hopper(own_products=request.param, architecture="sm_90")
    monkeypatch.setitem(registry._backends, backend.name, backend)
    with META:
        sizes = QWEN.model_dim, QWEN.hidden_dim, QWEN.experts
        yield MoE(*sizes, top_k=QWEN.k, backend=backend.name).bfloat16()
    registry.cached_select.cache_clear()


def tokens(count):
    return torch.empty(count, QWEN.model_dim, dtype=torch.bfloat16, device=META)


def test_a_training_step(layer, launches):
    x = tokens(8192).requires_grad_()
    loss = x.new_empty(())
    with launches:
        y = layer(x)
        torch.autograd.backward([add_aux_loss(layer, loss), y], [None, torch.empty_like(y)])
    assert all(p.grad is not None for p in (x, *layer.parameters()))
    assert {"gate", "place", "gate_backward", "unsort_sums"} <= {*launches.names}
    assert len(launches.names) <= 50, launches.names


def test_decoding(layer, launches):
    x = tokens(8)
    with torch.no_grad(), launches:
        layer.eval()(x)
    assert {"gate", "sort_few", "combine"} <= {*launches.names}
    assert len(launches.names) <= 12, launches.names


def combine(x, ids, backend):
    plan = Plan(ids.flatten(), torch.arange(3, device=META), *ids.shape)
    ops.combine(x.repeat(QWEN.k, 1), plan, backend=backend)


def dispatch(x, ids, backend):
    with pytest.raises(RuntimeError, match="meta"):  # It goes on to read the count of rows.
        ops.dispatch(x, ids, QWEN.experts, backend=backend)


def test_the_values_that_a_user_gives_are_checked_and_our_own_are_not(layer, launches):
    def assertions(call, *arguments, **named):
        launches.names.clear()
        with launches:
            call(*arguments, **named)
        return launches.names.count("_assert_async")

    x, ids = tokens(8), torch.empty(8, QWEN.k, dtype=torch.int64, device=META)
    layer.balance_weight = 0
    assert assertions(layer, x) == 0
    assert assertions(layer, x, routing=ids) == 1
    assert assertions(layer, x, routing=Routing(ids, ids.float())) == 1
    assert assertions(dispatch, x, ids, layer.backend) == 1
    assert assertions(combine, x, ids, layer.backend) == 2  # The plan's order, and its offsets.
