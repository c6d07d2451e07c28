"""Tests of the other folders, again on the stand-in device and under NCCL's rules."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

from moe_integrations import shard_experts
from moe_integrations.optim import ZeroOneAdam
from moe_integrations.parallel.state import full_optimizer_state
from tests.checkpoint import halves
from tests.lightning import modules
from tests.models import assert_same, layer_with, loss_of, tokens
from tests.optim import cases, spread
from tests.parallel import faults, layouts
from tests.ranks import here, run_ranks


@pytest.mark.slow_except("{'reentrant': True}")
@pytest.mark.parametrize(
    "options",
    [{"reentrant": True}, {"expert_slices": 2, "slice_mode": "data", "meta": True}],
    ids=str,
)
def test_layouts(options):
    layouts.check_layout(2, {"expert_parallel": 1} | options)


def in_two_levels(rank):
    whole, layer = layer_with("built-in"), layer_with("built-in")
    mesh = init_device_mesh(here().type, (2, 2), mesh_dim_names=("dp", "tp"))
    shard_experts(
        layer, mesh=mesh, tensor_parallel="tp", two_level=True, ranks_per_node=2, chunks=2
    )
    x = tokens(6, rank // 2).requires_grad_()
    assert_same(*((y := model(x), torch.autograd.grad(loss_of(y), x)) for model in (layer, whole)))


def test_two_levels_chunks_and_tensor_parallel_ranks():
    run_ranks(4, in_two_levels)


@pytest.mark.slow
def test_a_pipeline():
    layouts.check_pipeline(2, {})


@pytest.mark.slow
def test_an_exception_while_serving():
    run_ranks(2, faults.failing_while_serving)


@pytest.mark.slow
def test_prediction():
    assert run_ranks(3, modules.predicted_unevenly) == list(map(list, modules.UNEVEN[:3]))


def unstopped(_):
    model = halves.build("built-in", 0)
    halves.train(model, halves.optimizers_of(model, 0.05), range(4))
    return model.state_dict()


@pytest.mark.slow
def test_a_background_save_resumes_in_another_layout(tmp_path):
    run_ranks(2, halves.first_half, 2, "built-in", {}, tmp_path)
    layout = {"expert_parallel": 1, "fsdp": True}
    state = run_ranks(2, halves.second_half, 2, "built-in", layout, tmp_path)[0]
    assert_same(state, run_ranks(1, unstopped)[0])


def resumed_fit(rank, sizes, path):
    module, trainer = modules.Module(), modules.trainer_for(2, max_epochs=1)
    trainer.fit(module, modules.loader(sizes, rank))
    trainer.save_checkpoint(path)
    return modules.fit(rank, sizes, resume=path)


@pytest.mark.slow
def test_lightning_trains_on_uneven_batches_saves_and_resumes(tmp_path):
    sizes = (4, 5), ()
    results = run_ranks(2, resumed_fit, sizes, tmp_path / "saved.ckpt")
    assert_same(results[0][:2], modules.fit(None, sizes)[:2])


def in_one_bit(rank):
    model, optimizer = cases.fresh(ZeroOneAdam, "built-in", (1,))
    cases.train(rank, model, optimizer, 6)
    assert cases.copies_agree(model)
    return full_optimizer_state(model, optimizer)


def test_a_1_bit_optimizer():
    assert "worker_error@1/2" in run_ranks(2, in_one_bit)[0]["state"][0]


@pytest.mark.slow
def test_state_that_is_spread_over_the_ranks(tmp_path):
    run_ranks(2, spread.resumed, 2, "built-in", {"expert_parallel": 1}, tmp_path)
