"""Frozen parts, and the ways that people use FSDP2 and compile."""

from types import MethodType

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.nn.parallel import DistributedDataParallel

from moe_integrations import add_aux_loss, full_state_dict, parallelize, shard_experts
from moe_integrations.checkpoint import save_checkpoint
from tests.models import KINDS, Net, assert_same, layer_with, loss_of, oracle_net, tokens
from tests.ranks import run_ranks


def experts_only(rank, kind, options):
    whole, layer = layer_with(kind), layer_with(kind, seed=rank)
    for module in (whole, layer):
        module.router.requires_grad_(False)
    xs = [tokens(5, r).requires_grad_(r == 0) for r in range(4)]  # Replicas differ in that, too.
    for model, x, share in (
        (parallelize(layer, **options), xs[rank], 1),
        (whole, torch.cat(xs), 1 / 4),
    ):
        add_aux_loss(model, share * loss_of(model(x))).backward()
        torch.optim.SGD(model.parameters(), 0.5).step()
    assert_same(full_state_dict(layer), {} if rank else whole.state_dict())


@pytest.mark.slow_except("built-in-{'expert_parallel': 2}")
@pytest.mark.parametrize(
    "options", [{}, {"expert_parallel": 2}, {"expert_parallel": 2, "fsdp": True}], ids=str
)
@pytest.mark.parametrize("kind", KINDS)
def test_only_the_experts_train(kind, options):
    run_ranks(4, experts_only, kind, options)


def mistaken(rank, folder):
    layer, x = layer_with("built-in"), tokens(3, rank)
    layer.experts.requires_grad_(False)
    shard_experts(layer)
    with pytest.raises(ValueError, match="has overwritten"):
        DistributedDataParallel(nn.Sequential(layer))(x)

    shard_experts(layer := layer_with("built-in"), 1)
    with pytest.raises(ValueError, match="FSDP2 does not average"):
        fully_shard(layer, ignored_params=set(layer.experts.parameters()))(x)

    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "dp"))
    shard_experts(stage := nn.Sequential(layer_with("built-in")), mesh=mesh["dp"])
    with pytest.raises(ValueError, match="both have a layer '0'"):
        save_checkpoint(folder, stage)


def test_what_would_silently_lose_experts_raises(tmp_path):
    run_ranks(2, mistaken, tmp_path)


def under_fsdp(rank):
    other, x = Net(1), tokens(3, rank)
    model = parallelize(Net(), 2, fsdp=True, wrapper_options={"reshard_after_forward": False})
    model.load_state_dict(other.state_dict())
    with torch.no_grad():
        assert_same(model(x), other(x))
    assert_same(full_state_dict(model), {} if rank else other.state_dict(), 0)

    layer = layer_with("built-in", device="meta", shared_hidden_dim=2)
    layout = shard_experts(layer, 2)
    layout.fully_shard_experts(layer)
    fully_shard(layer, mesh=layout.data_mesh("cpu")).to_empty(device="cpu")
    whole = layer_with("built-in", shared_hidden_dim=2)
    for module in (layer, whole):
        torch.manual_seed(3)
        module.experts.reset_parameters()
        module.shared.reset_parameters()
    for name, tensor in full_state_dict(layer).items():
        assert name == "router.weight" or torch.equal(tensor, whole.get_parameter(name))


def test_fsdp_loads_full_tensors_and_starts_from_meta():
    run_ranks(4, under_fsdp)


def fsdp_gradients(rank, by_hand, dtype):
    net = Net(dtype=torch.float32)
    options = {"mp_policy": MixedPrecisionPolicy(reduce_dtype=dtype)}
    if by_hand:
        layout = shard_experts(net, 1)
        layout.fully_shard_experts(net, **options)
        for module in (net.dense, net):
            fully_shard(module, mesh=layout.data_mesh("cpu"), **options)
        net.predict = MethodType(Net.forward, net)  # It skips the root's hooks.
        register_fsdp_forward_method(net, "predict")
        run = net.predict
    else:
        run = parallelize(net, 1, fsdp=True, wrapper_options=options)
    add_aux_loss(net, loss_of(run(tokens(9, rank).float()))).backward()
    return {name: p.grad.full_tensor() for name, p in net.named_parameters()}


@pytest.mark.slow_except("dtype0-1e-05-False")
@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_fsdp_averages_in_the_dtypes_that_it_leaves_to_the_collective(by_hand, dtype, tolerance):
    state = {n: nn.Parameter(p.double()) for n, p in Net(dtype=torch.float32).named_parameters()}
    y, aux = oracle_net(state, torch.cat([tokens(9, 0), tokens(9, 1)]))
    (loss_of(y) / 2 + aux).backward()
    for name, grad in run_ranks(2, fsdp_gradients, by_hand, dtype)[0].items():
        assert (grad - state[name].grad).norm() < tolerance * state[name].grad.norm(), name


def test_a_compiled_block_keeps_its_names():
    net = Net()
    net.layers[0] = torch.compile(net.layers[0])
    assert full_state_dict(net).keys() == Net().state_dict().keys()
