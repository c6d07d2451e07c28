"""Quantised experts on two ranks are the dequantised ones in one process."""

import copy

import pytest
import torch
from torch import nn

from moe_integrations import (
    MoE,
    dequantize_experts,
    full_state_dict,
    parallelize,
    quantize_experts,
    rebalance_experts,
    shard_experts,
)
from moe_integrations.checkpoint import load_checkpoint, save_checkpoint
from moe_integrations.collectives.dtensors import whole
from tests.experts.codes import assert_same_state, dequantized, refuses
from tests.oracle import assert_near
from tests.ranks import reused, run_ranks

DIM = 40


@pytest.fixture(scope="module", autouse=True)
def _same_ranks():
    with reused():
        yield


def built(format=None, seed=0, hidden_dim=256):
    torch.manual_seed(seed)
    model = nn.Sequential(MoE(DIM, hidden_dim, 4, bias=True, balance_weight=0))
    if format:
        quantize_experts(model, format)
    return model


def assert_trains_as(model, wrapper, twin, rank, counts=(7, 30)):
    """One step of SGD, after which the dequantised models are the same again."""
    x = torch.randn(sum(counts), DIM, generator=torch.Generator().manual_seed(1))
    own, x = x.split(counts)[rank].clone().requires_grad_(), x.double().requires_grad_()
    (right := twin.double()(x)).square().sum().div(2).backward()
    with torch.no_grad():
        assert_near(wrapper(own), right.split(counts)[rank], 1e-5)
    wrapper(own).square().sum().backward()
    assert_near(own.grad, 2 * x.grad.split(counts)[rank], 1e-5)
    trained = [name for name, p in model.named_parameters() if p.requires_grad]
    for one in (model, twin):
        with torch.no_grad():
            for parameter in map(one.get_parameter, trained):
                parameter -= parameter.grad
    state = full_state_dict(model)
    for name in trained if rank == 0 else ():
        assert_near(whole(state[name]), twin.get_parameter(name), 1e-5, name)


def train(rank, format, shard_first, options):
    model, right = built(), built(format)
    if shard_first:
        shard_experts(model, **options)
    quantize_experts(model, format)
    if state := full_state_dict(model):
        assert_same_state(right, state)
    counts = (0, 30) if format == "int8" else (7, 30)
    assert_trains_as(model, parallelize(model, **options), dequantized(right), rank, counts)


SLICED = {"expert_parallel": 1, "expert_slices": 2}


@pytest.mark.parametrize(
    ("format", "shard_first", "options"),
    [
        ("int8", False, {"expert_parallel": 2}),
        ("fp8", True, SLICED | {"slice_mode": "model"}),
        ("int4", False, SLICED | {"slice_mode": "data"}),
        ("mxfp4", True, {"expert_parallel": 2}),
        ("nf4", False, {"expert_parallel": 1}),
    ],
    ids=str,
)
def test_any_layout_equals_one_process(format, shard_first, options):
    run_ranks(2, train, format, shard_first, options)


def train_under_fsdp(rank):
    model = built("int4")
    twin = dequantized(model)
    assert_trains_as(model, parallelize(model, 1, fsdp=True), twin, rank)
    with pytest.raises(ValueError, match="under FSDP2"):
        dequantize_experts(model)


@pytest.mark.slow
def test_fsdp():
    run_ranks(2, train_under_fsdp)


def train_adapters(rank):
    import peft

    config = peft.LoraConfig(
        r=2, target_modules=[], target_parameters=["w_in", "w_out"], init_lora_weights=False
    )
    for options in ({"expert_parallel": 2}, SLICED):
        model = peft.get_peft_model(built("int4"), config)
        twin = dequantized(model)
        assert_trains_as(model, parallelize(model, **options), twin, rank)


@pytest.mark.slow
def test_lora():
    pytest.importorskip("peft")
    run_ranks(2, train_adapters)


def move_save_and_load(rank, folder):
    model, right, x = built("int4"), built("int4"), torch.randn(9, DIM)
    shard_experts(model, 2)
    assert rebalance_experts(model, loads={"0": [9, 8, 1, 1]})["0"].experts_moved
    assert_near(model(x), right(x), 1e-5)
    save_checkpoint(folder, model)

    loaded, assigned = built("int4", seed=1), built("int4", seed=1)
    for one in (loaded, assigned):
        shard_experts(one, **SLICED)
    load_checkpoint(folder, loaded)
    assigned.load_state_dict(right.state_dict())
    for one in (model, loaded, assigned):
        dequantize_experts(one)
        if state := full_state_dict(one):
            assert_same_state(dequantized(right), state)


def test_rebalancing_and_checkpoints_keep_the_codes(tmp_path):
    run_ranks(2, move_save_and_load, tmp_path / "saved")
    model, other = built("int4", seed=1), built("nf4", seed=1)
    load_checkpoint(tmp_path / "saved", model)
    assert_same_state(model, built("int4").state_dict())
    refuses(other, "has no .*scales_nf4_v1", load_checkpoint, tmp_path / "saved", other)


def refuse_together(rank):
    model = built(hidden_dim=64)
    shard_experts(model, **SLICED)
    refuses(model, "inside the blocks of 128", quantize_experts, model, "int8")
    refuses(model, "disagree on format", quantize_experts, model, ["int4", "nf4"][rank])
    broken = copy.deepcopy(model)
    broken[0].experts.w_in.data[0, 0, 0] = [0, torch.nan][rank]
    refuses(broken, "not finite", quantize_experts, broken, "int4")

    model = built("int8", hidden_dim=64)
    refuses(model, "inside the blocks of 128", shard_experts, model, 1, 2)
    model = built(["int4", "nf4"][rank])
    refuses(model, "disagree", shard_experts, model, 2)
    ddp = parallelize(model := built(), 1)
    refuses(model, "DistributedDataParallel holds", quantize_experts, ddp, "int4")


def test_bad_input_on_one_rank_stops_all():
    run_ranks(2, refuse_together)
