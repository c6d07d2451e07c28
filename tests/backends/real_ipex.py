"""The layer under a real `ipex.optimize`. That needs torch 2.8, so .ci/ipex runs this file."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import moe_backends
from moe_backends import conformance
from moe_backends.xpu import ipex
from moe_integrations import MoE, add_aux_loss, routing_stats
from tests.oracle import assert_near
from tests.ranks import run_ranks


def model_with_optimizer():
    layer = MoE(16, 8, 4, bias=True, shared_hidden_dim=8, z_weight=0.01)
    model = nn.Sequential(nn.Linear(16, 16), layer, nn.Linear(16, 16))
    return model, torch.optim.SGD(model.parameters(), 0.1)


def train(model, optimizer, x, dtype):
    """The layer's change in three steps."""
    before = [p.detach().clone() for p in model[1].parameters()]
    for _ in range(3):
        with torch.autocast("cpu", enabled=dtype is not None):
            y = model(x)
        add_aux_loss(model, (y.float() - x).square().sum(1).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [p - start for p, start in zip(model[1].parameters(), before, strict=True)]


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-4), (torch.bfloat16, 2**-4)])
def test_training(dtype, tolerance):
    (model, optimizer), x = model_with_optimizer(), torch.randn(12, 16)
    # Prepacking in bf16 needs AVX-512.
    packs = dtype is None or torch.backends.cpu.get_cpu_capability() == "AVX512"
    optimized = ipex.load().optimize(model, dtype, optimizer, weights_prepack=packs)
    assert optimized[0][0].weight.dtype == (dtype or torch.float32)
    assert optimized[0][1].router.weight.dtype == torch.float32
    assert hasattr(optimized[1], "params_attr")
    changes = train(*optimized, x, dtype), train(model, optimizer, x, dtype)
    for actual, expected in zip(*changes, strict=True):
        assert expected.any()
        assert_near(actual, expected, tolerance)
    assert routing_stats(optimized[0])["1"]["counts"].sum() == 24
    assert moe_backends.select("cpu").name == "cpu"


@torch.no_grad()
def test_inference():
    model, x = model_with_optimizer()[0].eval(), torch.randn(12, 16)
    assert_near(ipex.load().optimize(copy.deepcopy(model))(x), model(x), 1e-5)


@pytest.mark.parametrize("name", ["reference", "cpu"])
def test_conformance_with_the_torch_functions_that_ipex_replaces(name):
    ipex.load()
    assert not any(why for _, why in conformance.run(moe_backends.select("cpu", name), "cpu"))


def recipe(_):
    from tests.recipes.tiny_lm import fitted

    for optimizer in ("optimizer=muon", "optimizer=adamw"):
        plain, optimized = (fitted(optimizer, f"accelerator.ipex={on}") for on in (False, True))
        torch.testing.assert_close(list(optimized.parameters()), list(plain.parameters()))
    assert [hasattr(m.trainer.optimizers[0], "params_attr") for m in (plain, optimized)] == [0, 1]


def test_the_recipe_s_switch_on_two_ranks(tmp_path, monkeypatch):
    (tmp_path / "moe_configs").symlink_to(Path(__file__).parents[2] / "configs")
    monkeypatch.syspath_prepend(tmp_path)  # Only installing gives the folder that name.
    run_ranks(2, recipe)
