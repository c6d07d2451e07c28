"""How many launches a step takes. A kernel of ours is one, and so is an operator of torch's."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from moe_backends import Plan, registry
from moe_backends.cuda import CudaBackend
from moe_backends.triton import launch
from moe_integrations import MoE, Routing, add_aux_loss, ops, shard_experts, skip_weight_checks
from moe_integrations.collectives import groups
from moe_integrations.exchange.handshake import Handshake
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
        result = operator(*args, **kwargs or {})
        on_device = any(getattr(leaf, "is_meta", False) for leaf in tree_leaves([args, result]))
        if on_device and not (operator.is_view or "empty" in name or name == "_unsafe_view"):
            self.names.append(name)
        return result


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


@pytest.fixture
def on_8_ranks(layer, launches, monkeypatch):
    """No message goes anywhere. Every peer seems to make this rank's call, with an even load."""
    post, calls = Handshake._post, []

    def posting(handshake, call, *rest):
        calls.append(call)
        return post(handshake, call, *rest)

    def read_headers(headers):
        launches.names.append("wait")
        counts = [5400, 8192] * ((headers.shape[2] - len(calls[-1])) // 2)
        with _disable_current_modes():
            return torch.tensor([*calls[-1], *counts], device="cpu").expand(headers.shape)

    def all_to_all(*_, **__):
        launches.names.append("all_to_all")
        return SimpleNamespace(wait=lambda: None)

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    monkeypatch.setattr(groups, "_gathered", lambda data, n, _: [data[:n].ljust(n)] * 8)
    shard_experts(layer)
    skip_weight_checks(layer)
    monkeypatch.setattr(Handshake, "_post", posting)
    monkeypatch.setattr(torch.Tensor, "cpu", read_headers)
    monkeypatch.setattr(dist, "all_to_all_single", all_to_all)
    yield layer
    dist.destroy_process_group()


def test_a_training_step_on_8_ranks(on_8_ranks, launches):
    x = tokens(8192).requires_grad_()
    loss = x.new_empty(())
    for _ in range(2):  # The first call makes a table of slots.
        on_8_ranks.zero_grad()
        x.grad = None
        launches.names.clear()
        with launches:
            y = on_8_ranks(x)
            total = add_aux_loss(on_8_ranks, loss)
            torch.autograd.backward([total, y], [None, torch.empty_like(y)])
    names = launches.names
    assert all(p.grad is not None for p in (x, *on_8_ranks.parameters()))
    assert names.count("all_to_all") == 5 + 1  # The one more is the header of a backward pass.
    after_wait = names[names.index("wait") + 1 :]
    product = next(
        i for i, name in enumerate(after_wait) if name in ("hidden_layer", "_grouped_mm")
    )
    assert product <= 15, " ".join(names)
    assert len(names) <= 100, (len(names), " ".join(names))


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
