"""What matters only where the model is not on the CPU."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from moe_integrations import MoE, add_aux_loss, full_state_dict, parallelize
from moe_integrations.collectives import HalfHookState, half_all_reduce, half_hook
from tests.lightning.modules import Module, loader, trainer_for
from tests.models import Net, assert_same, layer_with, tokens
from tests.nccl.device import seen
from tests.ranks import here, run_ranks


def saved_after_fit(rank, path):
    module, trainer = Module(), trainer_for(2, {"fsdp": True}, max_epochs=1)
    trainer.fit(module, loader(((4,), (3,)), rank))
    assert module.device.type == "cpu"
    trainer.save_checkpoint(path)
    return full_state_dict(module)


@pytest.mark.slow
def test_fsdp_saves_after_lightning_has_moved_it_to_the_cpu(tmp_path):
    state = run_ranks(2, saved_after_fit, tmp_path / "last.ckpt")[0]
    assert_same(Module.load_from_checkpoint(tmp_path / "last.ckpt").state_dict(), state, 0)


def on_a_sub_mesh(rank):
    mesh = init_device_mesh(here().type, (2, 2), mesh_dim_names=("pp", "dp"))
    dist.group.WORLD.bound_device_id = here()  # As init_process_group(device_id=...) leaves it.
    if rank < 2:
        x = tokens(3, rank)
        assert_same(parallelize(Net(), mesh=mesh["dp"])(x), Net()(x))
    dist.all_reduce(torch.ones(1, device=here()))
    assert dist.group.WORLD.bound_device_id == here()


def test_a_sub_mesh_makes_its_groups_alone_in_a_world_that_is_bound_to_devices():
    run_ranks(4, on_a_sub_mesh)


def beside_gloo(rank):
    model = parallelize(MoE(32, 64, 4, device="meta")).module
    gc.collect()  # The stand-in cannot move weights that DDP still refers to.
    assert {parameter.device for parameter in model.parameters()} == {here()}
    states, experts = [], sum(p.nbytes for p in model.experts.parameters())
    for device, sent in ((here(), experts), ("cpu", 0)):
        seen.bytes_sent = 0
        states.append(full_state_dict(model.to(device)))
        assert seen.bytes_sent == sent
    assert_same(*states, 0)


@pytest.mark.parametrize("backend", ["gloo+nccl"])
def test_weights_use_the_accelerator_where_the_world_has_gloo_too(backend):
    run_ranks(2, beside_gloo)


def in_half(rank):
    sizes = [2**22 + 1, 2**18, 5]
    tensors = [torch.full((n,), 1.0 + rank, device=here()) for n in sizes]
    seen.collectives, seen.waits = 0, []
    half_all_reduce(tensors)
    assert (seen.collectives, len(seen.waits)) == (3, 1)
    tensors[1][0] = 1e6 * rank  # It overflows.
    half_all_reduce(tensors)
    assert [t.unique().tolist() for t in tensors] == [[1.5], [1.5, 5e5], [1.5]]

    model = nn.Sequential(*(nn.Linear(20, 20) for _ in range(3))).to(here())
    ddp = DistributedDataParallel(model, bucket_cap_mb=0.001)
    ddp.register_comm_hook(HalfHookState(), half_hook)
    for _ in range(3):  # DDP makes its buckets anew after the first step.
        seen.waits = []
        ddp(torch.ones(20, device=here())).sum().backward()
    assert len(seen.waits) == 1


def test_a_mean_in_fp16_sends_whole_tensors_and_waits_once():
    run_ranks(2, in_half)


def waits_in_each_step(rank):
    model, x, waits = parallelize(layer_with("built-in")), tokens(5, rank), []
    for _ in range(5):
        seen.waits = []
        add_aux_loss(model, model(x).sum()).backward()
        waits.append([name for name in seen.waits if name != "moe_backends.reference"])
    return waits


def test_an_ordinary_step_waits_only_for_the_header():
    *_, third, fourth, fifth = run_ranks(2, waits_in_each_step)[0]
    assert third == fifth == ["moe_integrations.exchange.handshake"]
    assert "moe_integrations.parallel.watch" in fourth
