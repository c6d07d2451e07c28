"""Compiled, exported and ONNX models equal eager ones on lengths that they have not seen."""

import copy

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

from moe_integrations import (
    MoE,
    add_aux_loss,
    balance_on_step,
    parallelize,
    record_routing,
    routing_stats,
)
from moe_integrations.routing import CosineRouter, ExpertChoice, GroupLimited, Router
from tests.models import DIM, Net, Stacked, assert_same, layer_with, listed, loss_of, tokens
from tests.ranks import run_ranks

SETTINGS = {
    "default": dict,
    "everything": lambda: {
        "router": Router(DIM, 4, scores="sigmoid", choice=GroupLimited(2, 1), bias_rate=0.05),
        "capacity_factor": 0.8,
        "seat_by": "score",
        "balance_scope": "step",
        "z_weight": 0.1,
        "bias": True,
        "shared_hidden_dim": 3,
        "shared_gate": True,
    },
    "unfused": lambda: {
        "router": CosineRouter(DIM, 4, projection_dim=3, choice=ExpertChoice()),
        "activation": torch.tanh,
        "weigh_input": True,
        "balance_scope": "sequence",
    },
}
OWN = {
    "stacked": lambda: {"hidden_dim": None, "experts": Stacked(4)},
    "listed": lambda: {"hidden_dim": None, "experts": listed(4)},
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def build(setting):
    return MoE(DIM, num_experts=4, **{"hidden_dim": 5} | (SETTINGS | OWN)[setting]()).double()


def inputs(count):
    x = tokens(3 * count, count).view(3, count, DIM)
    return x, x[..., 0] > -1


def train(layer, forward, counts):
    """What a few steps of two micro-batches give."""
    optimizer, results = torch.optim.SGD(layer.parameters(), 0.1), []
    with balance_on_step(layer, optimizer):
        for count in counts:
            for x, mask in (inputs(count), inputs(count + 1)):
                loss = add_aux_loss(layer, loss_of(forward(x.requires_grad_(), mask)), scale=30)
                (loss / 2).backward()
                results.append((loss.detach(), x.grad, routing_stats(layer)))
            optimizer.step()
            optimizer.zero_grad()
    return results, layer.state_dict()


@pytest.mark.slow_except("unfused-aot_eager")
@pytest.mark.parametrize(
    ("setting", "backend"),
    [
        ("default", "inductor"),
        ("everything", "inductor"),
        *((s, "aot_eager") for s in ("unfused", *OWN)),
    ],
)
def test_one_full_graph_trains_on_any_length(setting, backend):
    layer = build(setting)
    eager, twin = copy.deepcopy(layer), copy.deepcopy(layer)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    assert_same(train(layer, compiled, [9]), train(eager, eager, [9]))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(train(layer, compiled, [4, 40]), train(eager, eager, [4, 40]))
        train(twin, torch.compile(twin, fullgraph=True, dynamic=True, backend=backend), [5])


@pytest.mark.slow
def test_one_full_graph_without_a_mask():
    layer = MoE(DIM, 5, 4, capacity_factor=0.8, z_weight=0.1).double()
    eager = copy.deepcopy(layer)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    mine = train(layer, lambda x, _: compiled(x), [9, 4])
    assert_same(mine, train(eager, lambda x, _: eager(x), [9, 4]))


@pytest.mark.slow
@pytest.mark.parametrize("inside", [True, False], ids=["inside", "outside"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_with_activation_checkpointing_inside_or_outside(reentrant, inside):
    layer = build("everything")
    eager, compiled = copy.deepcopy(layer), torch.compile(fullgraph=True, backend="aot_eager")
    inner = layer if inside else compiled(layer)

    def forward(x, mask):
        return checkpoint(inner, x, mask, use_reentrant=reentrant)

    assert_same(
        train(layer, compiled(forward) if inside else forward, [6]), train(eager, eager, [6])
    )


def test_compiled_calls_without_gradients_add_nothing_and_a_missing_loss_warns():
    net = Net()
    compiled = torch.compile(net, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        compiled(tokens(5, 0))
    assert add_aux_loss(net, torch.zeros(())) == 0
    with pytest.warns(UserWarning, match="leaves out the auxiliary loss"):
        compiled(tokens(5, 0)).sum().backward()


def sharded(rank):
    eager, layer = (layer_with("built-in", shared_hidden_dim=2) for _ in range(2))
    compiled = torch.compile(parallelize(layer), backend="aot_eager")
    assert_same(train(layer, compiled, [4 + rank]), train(eager, parallelize(eager), [4 + rank]))


@pytest.mark.slow
def test_a_sharded_layer_compiles_round_its_exchange():
    run_ranks(2, sharded)


def any_length():
    length = torch.export.Dim.DYNAMIC
    return {"x": {1: length}, "mask": {1: length}}


@pytest.mark.parametrize("setting", SETTINGS | OWN)
def test_export(setting, tmp_path):
    layer = build(setting).eval()
    torch.export.save(
        torch.export.export(layer, inputs(9), dynamic_shapes=any_length()), tmp_path / "a.pt2"
    )
    exported = torch.export.load(tmp_path / "a.pt2").module()
    for count in (2, 50):
        assert_same(exported(*inputs(count)), layer(*inputs(count)))


@pytest.mark.slow
@pytest.mark.parametrize("setting", [*SETTINGS, "listed"])
def test_onnx(setting, tmp_path):
    runtime, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
    layer, (x, mask), path = build(setting).float().eval(), inputs(9), tmp_path / "layer.onnx"
    torch.onnx.export(layer, (x.float(), mask), path, dynamic_shapes=any_length(), dynamo=True)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    session = runtime.InferenceSession(path)
    for x, mask in (
        inputs(1),
        inputs(50),
        (inputs(4)[0] * 0, inputs(4)[1]),
    ):  # The last is all ties.
        (y,) = session.run(None, {"x": x.float().numpy(), "mask": mask.numpy()})
        torch.testing.assert_close(torch.from_numpy(y), layer(x.float(), mask))


def test_one_graph_counts_equal_calls_twice_and_those_without_gradients_never():
    def forward(layer, x):
        with torch.no_grad():
            teacher = layer(2 * x)
        return (layer(x) + layer(x) - teacher).sum()

    layer, x = layer_with("built-in"), tokens(9, 0)
    compiled = torch.compile(forward, fullgraph=True, backend="aot_eager")
    assert_same(*(add_aux_loss(layer, run(layer, x)) for run in (compiled, forward)))


def test_a_compiled_model_s_routing_is_recorded():
    layer, x = layer_with("built-in"), tokens(9, 0)
    (compiled := torch.compile(layer, fullgraph=True, backend="eager"))(x)
    with record_routing(compiled) as recorded:
        compiled(x)
    assert torch.equal(recorded[""][0], layer.router(x, None, 2).ids)


@pytest.mark.parametrize("traced", [9, 64])
def test_exported_expert_choice_with_a_quota_of_one_or_more(traced):
    layer = layer_with("built-in", 16, top_k=1, router=Router(DIM, 16, choice=ExpertChoice()))
    length = {"x": {0: torch.export.Dim.DYNAMIC}}
    exported = torch.export.export(layer, (tokens(traced, 0),), dynamic_shapes=length).module()
    for x in (tokens(5, 1), tokens(100, 1)):
        assert_same(exported(x), layer(x))


@pytest.mark.slow
def test_a_cuda_graph_leaves_out_the_operators_that_read_the_layer_s_state():
    """It would replay the gradient and the counts that they found when it was captured."""
    reading = set()

    def compiler(graph, _):
        for node in graph.graph.nodes:
            schema = getattr(node.target, "_schema", None)
            if schema and any(argument.name == "handle" for argument in schema.arguments):
                reading.add(node.target)
        return make_boxed_func(graph.forward)

    layer = MoE(DIM, 5, 4, balance_scope="step").double()
    forward = torch.compile(layer, backend=aot_autograd(fw_compiler=compiler), fullgraph=True)
    add_aux_loss(layer, forward(*inputs(2)).sum()).backward()
    assert len(reading) == 3
    assert all(torch.Tag.cudagraph_unsafe in operator.tags for operator in reading)
