"""What Tutel's programs use, and the faults that the adapter leaves out."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from moe_integrations import full_state_dict, serve_experts
from moe_integrations.tutel import fast_cumsum_sub_one, fast_dispatcher, net, system
from tests.oracle import assert_near
from tests.ranks import run_ranks
from tests.tutel.layers import FFN, GATE, build
from tests.tutel.program import PROGRAM


def test_the_attributes_that_programs_use():
    seen, dicts = [], (dict(GATE), dict(FFN))
    layer = build(
        *dicts,
        scan_expert_func=lambda name, _: seen.append(name),
        result_func=lambda y: (y, y.l_aux),
    )
    assert dicts == (GATE, FFN)
    assert seen == [name for name, _ in layer.get_parameter_iterator("local_experts")]
    assert [name for name, _ in layer.get_parameter_iterator("gate")] == ["0.wg.weight"]
    assert isinstance(layer.experts.batched_fc2_w, nn.Parameter)
    assert (layer.num_local_experts, layer.num_global_experts, layer.sharded_count) == (4, 4, 1)
    assert (layer.global_expert_count(3), layer.group) == (3, None)
    x = torch.randn(2, 5, 4)
    y, l_aux = layer(x)
    assert (l_aux.requires_grad, layer.dispatch_count.sum()) == (True, 20)
    assert torch.equal(copy.deepcopy(layer)(x)[0], y)
    assert torch.equal(layer(x.view(10, 2, 2), reserve_dims=2)[0].view_as(y), y)
    assert layer(x[:0])[0].shape == (0, 5, 4)
    layer.experts.reset_parameters()
    assert not torch.equal(layer(x)[0], y)


def test_the_older_forms():
    x = torch.randn(9, 4)
    assert torch.equal(build("Top2Gate", fp32_gate=True)(x), build({"type": "top", "k": 2})(x))
    expert = nn.Linear(4, 4)
    assert_near(build({"type": "top", "capacity_factor": 0}, expert)(x), expert(x), 1e-6)
    assert (
        "experts.1.weight" in build(experts=nn.ModuleList([expert, nn.Linear(4, 4)])).state_dict()
    )


class OwnGate(nn.Module):
    def __init__(self, model_dim, num_global_experts, k, capacity_factor):
        super().__init__()
        self.top_k, self.wg = k, nn.Linear(model_dim, num_global_experts, bias=False)

    def forward(self, x):
        return self.wg(x)


class OwnExperts(nn.Module):
    def __init__(self, model_dim, num_experts_per_device, sharded_count):
        super().__init__()
        self.ffn = build(experts=FFN | {"count_per_node": num_experts_per_device}).experts

    def forward(self, x, layer):
        assert len(x) == layer.num_local_experts
        hidden = (x @ self.ffn.batched_fc1_w.mT + self.ffn.batched_fc1_bias[:, None]).relu()
        return hidden @ self.ffn.batched_fc2_w + self.ffn.batched_fc2_bias[:, None]


def custom(rank):
    gate, experts = (
        GATE | {"type": "custom", "module": OwnGate},
        {"type": "custom", "module": OwnExperts},
    )
    own, built_in = build(gate, experts | {"count_per_node": 4}), build()
    x = torch.randn(9, 4)[: 9 * (1 - rank)]
    for layer in (own, built_in):
        layer(x).square().sum().backward()
    assert_near(own(x), built_in(x), 1e-6)
    assert_near(own.experts.ffn.batched_fc1_w.grad, built_in.experts.batched_fc1_w.grad, 1e-6)


@pytest.mark.parametrize("ranks", [1, 2])
def test_custom_gates_and_experts(ranks):
    run_ranks(ranks, custom)


def test_an_activation_may_hold_a_dropout():
    dropout, x = nn.Dropout(0.5), torch.randn(30, 4)
    layer = build(experts=FFN | {"activation_fn": lambda h: dropout(h.relu())})
    assert not torch.equal(layer(x), layer(x))
    dropout.eval()
    assert_near(layer(x), build()(x), 1e-6)


def test_capacity_0_in_a_call_is_dropless_and_no_capacity_rounds_to_0():
    layer, x = build(GATE | {"capacity_factor": 0.01}), torch.randn(4).expand(3, 4)
    assert layer(x).any(1).tolist() == [True, False, False]
    assert layer(x, capacity_factor=0, a2a_ffn_overlap_degree=2).any(1).all()
    assert layer(x).any(1).tolist() == [True, False, False]


def test_fp64_is_not_rounded_through_fp32():
    layer, x = build().double(), torch.randn(5, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(layer, x)


def test_loading():
    layer, state = build(), build(seeds=(2, 2, 2)).state_dict()
    older = {key: t[:, None] if "bias" in key else t for key, t in state.items() if t.ndim}
    layer.load_state_dict(older)
    torch.testing.assert_close(layer.state_dict(), state)
    with pytest.raises(RuntimeError, match="Missing key.*batched_fc1_w"):
        layer.load_state_dict({key: t for key, t in state.items() if "fc1_w" not in key})
    layer.load_state_dict({}, strict=False)
    torch.testing.assert_close(layer.state_dict(), state)
    with pytest.raises(ValueError, match="is 8 in the state dict"):
        layer.load_state_dict(state | {"_num_global_experts": torch.tensor(8)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gate": GATE | {"capacity": 1}}, "'capacity'.*capacity_factor"),
        ({"gate": {"type": "hash"}}, "is 'hash'"),
        ({"gate": "TopGate"}, "is 'TopGate'"),
        ({"experts": FFN | {"hidden": 3}}, "'hidden'"),
        ({"experts": FFN | {"count_per_node": -2}}, "count_per_node is -2"),
        ({"experts": None}, "experts is None"),
        ({"parallel_type": "both"}, "is 'both'"),
        ({"is_gshard_loss": False}, "gate_noise"),
        ({"overlap": 2}, "overlap"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(**options)


def test_the_dispatcher_by_hand():
    dispatcher = fast_dispatcher(2, 1, 1, dispatch_dtype=torch.float64)
    ids = torch.tensor([1, 0, 1, 1])
    seats = fast_cumsum_sub_one(nn.functional.one_hot(ids)).gather(1, ids[:, None])
    dispatcher.update([ids], [seats], [torch.tensor([2.0, 3, 4, 5])], capacity=2)
    buffer = dispatcher.encode(torch.tensor([[10.0], [20], [30], [40]]).double())
    assert buffer[:, 0].tolist() == [20, 0, 10, 30]
    assert dispatcher.decode(buffer)[:, 0].tolist() == [20, 60, 120, 0]


def as_swin_does(rank):
    model, x = (
        nn.Sequential(build(seeds=(1, rank + 1, 1), a2a_ffn_overlap_degree=2)),
        torch.randn(5, 4),
    )
    whole = full_state_dict(model)
    assert rank or whole["0.experts.batched_fc1_w"].shape == (8, 6, 4)
    y = model(x)
    model._ddp_params_and_buffers_to_ignore = [
        n for n, _ in model.named_parameters() if "experts" in n
    ]
    assert torch.equal(DistributedDataParallel(model)(x), y)
    with pytest.raises(ValueError, match="has overwritten"):
        DistributedDataParallel(nn.Sequential(model))(x)


def test_in_stock_ddp():
    run_ranks(2, as_swin_does)


def sliced_llama(rank):
    experts = {"type": "llama_ffn", "hidden_size_per_expert": 5}
    whole = build(experts=experts | {"count_per_node": 1}, group=net.create_standalone_group())
    layer, x = (
        build(experts=experts | {"count_per_node": -3}, parallel_type="model"),
        torch.randn(6, 4),
    )
    for name, flat in whole.experts.named_parameters():
        layer.experts.get_parameter(name).data = net.zero_scatter(flat.detach(), net.simple_split)[
            0
        ]
    for module in (layer, whole):
        module(x).sum().backward()
    assert_near(layer(x, inequivalent_tokens=True, capacity_factor=1), whole(x), 1e-6)
    assert_near(net.zero_gather(layer.experts.W_fc2.grad, [20]), 3 * whole.experts.W_fc2.grad, 1e-6)


def test_flat_experts_in_slices_that_do_not_divide():
    run_ranks(3, sliced_llama)


def collectives(rank):
    session = system.init_data_model_parallel(group_count=2, backend="gloo")
    assert system.get_local_session() is session
    assert (session.data_rank, session.model_rank, session.local_rank) == (*divmod(rank, 2), rank)
    assert net.simple_all_gather(torch.tensor([rank]), session.data_group).tolist() == [
        rank % 2,
        rank % 2 + 2,
    ]
    assert net.create_groups_from_world(-2).model_group is session.model_group

    xs = [torch.arange(32.0).view(4, 2, 4) + 100 * r for r in range(4)]
    part, total, ones = slice(rank, rank + 1), sum(xs), torch.ones(4, 2, 4)
    from_all = torch.arange(1.0, 5) * ones
    # Each rank's loss is (rank + 1) × the sum of its output.
    for call, value, grad in [
        (lambda x: net.all_to_all(x, 1, 2), torch.cat([x[..., part] for x in xs], 1), from_all),
        (
            lambda x: net.all_to_all(x, 0, 2, background=True)(),
            torch.cat([x[..., part] for x in xs]),
            from_all,
        ),
        (net.all_to_all_single, torch.cat([x[part] for x in xs]), from_all.transpose(0, 2)),
        (lambda x: net.all_gather(x, 1), torch.cat(xs, 1), (rank + 1) * ones),
        (net.zero_gather, torch.cat(xs), 10 * ones),
        (lambda x: net.reduce_scatter(x, 2), total[..., part], from_all),
        (lambda x: net.spatial_split(x, 2), xs[rank][..., part], from_all),
        (net.allreduce_forward, total, (rank + 1) * ones),
        (net.allreduce_backward, xs[rank], 10 * ones),
    ]:
        y = call(x := xs[rank].clone().requires_grad_())
        ((rank + 1) * y.sum()).backward()
        assert torch.equal(y, value)
        assert torch.equal(x.grad, grad)

    assert net.simple_broadcast(torch.tensor(rank), 2) == 2
    net.simple_all_reduce(
        most := torch.tensor(rank), op=torch.distributed.ReduceOp.MAX, inplace=True
    )
    assert most == 3
    (joined,), sizes = net.batch_all_gather_v([torch.full((rank,), rank)])
    assert (joined.tolist(), sizes.tolist()) == ([1, 2, 2, 3, 3, 3], [0, 1, 2, 3])

    shared, expert = nn.Parameter(torch.zeros(5)), nn.Parameter(torch.zeros(1))
    expert._tutel_expert = True
    optimizer = net.TutelDistributedOptimizer([shared, expert], average_shared=True)
    optimizer.warp_local(torch.optim.SGD, lr=1.0)
    (rank * (shared @ torch.arange(5.0) + expert.sum())).backward()
    optimizer.step()
    assert (shared.tolist(), expert.item()) == ([0, -1.5, -3, -4.5, -6], -rank)


def test_net_and_system():
    run_ranks(4, collectives)


@pytest.mark.slow
def test_an_unedited_program_runs(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "moe_integrations.tutel", program, "--flag"]
    assert subprocess.check_output(command, text=True).endswith("experts: 1 --flag\n")


def test_attributes_that_programs_set_take_effect():
    layer, x = build(), torch.randn(5, 4)
    layer.is_postscore, layer.experts.activation_fn = False, torch.tanh
    expected = build(experts=FFN | {"activation_fn": torch.tanh}, is_postscore=False)
    assert torch.equal(layer(x), expected(x))


def inequivalent(rank):
    layer, x = build(GATE | {"k": 1, "capacity_factor": 1.0}), torch.ones((4, 24)[rank], 4)
    assert layer(x, inequivalent_tokens=True).any(1).sum() == 3  # ⌈24 / 8⌉ on both.
    with serve_experts(layer):
        for _ in range(rank):
            layer(x, inequivalent_tokens=True)
    with pytest.raises(ValueError, match=(r"ranks \[1\] raised", "input has shape")[rank]):
        layer(x[:, rank:], inequivalent_tokens=True)


def test_inequivalent_tokens():
    run_ranks(2, inequivalent)
