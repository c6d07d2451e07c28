"""Other code that takes a rank's experts for all of them is found out early in training."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations, parametrize, prune

from moe_integrations import MoE, add_aux_loss, parallelize, shard_experts, skip_weight_checks
from moe_integrations.checkpoint import load_checkpoint, save_checkpoint
from tests.models import DIM, KINDS, Net, assert_same, layer_with, loss_of, tokens
from tests.parallel.faults import raises
from tests.ranks import run_ranks


def train(rank, model, steps, after_backward=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(steps):
        optimizer.zero_grad()
        add_aux_loss(model, loss_of(model(tokens(9, 10 * step + rank)))).backward()
        after_backward()
        optimizer.step()


def broadcast(weight):
    dist.broadcast(weight.detach(), 0)


def average(weight):
    dist.all_reduce(weight.detach().div_(2))


def draw(weight):
    nn.init.normal_(weight, generator=torch.Generator().manual_seed(0))


def made_equal(rank):
    equal = "has become the same on ranks 0 and 1"
    for change in (broadcast, average, draw):
        for experts in (2, 4):
            model = parallelize(layer_with("built-in", experts))
            change(model.module.experts.w_out)
            with raises(f"experts.w_out {equal}"):
                train(rank, model, 1)

    model = parallelize(layer_with("built-in"))
    draw(model.module.experts.w_out)
    model.module.load_state_dict({"router.weight": model.module.router.weight}, strict=False)
    with raises(equal):  # That load gave no expert its weights.
        train(rank, model, 1)

    model = parallelize(layer_with("stacked"), fsdp=True)
    train(rank, model, 3)
    average(model.experts.weight.detach().to_local())
    with raises(equal):
        train(rank, model, 1)

    shard_experts(layer := layer_with("built-in", device="meta"))
    for weight in layer.to_empty(device="cpu").parameters():
        draw(weight)
    with raises(equal):
        layer.forward(tokens(3, rank))


def test_different_experts_that_have_become_equal():
    run_ranks(2, made_equal)


def equal_on_purpose(rank, folder):
    for kind in KINDS:
        model = parallelize(layer_with(kind))
        for name, parameter in model.named_parameters():
            if "bias" in name:
                nn.init.zeros_(parameter)
        train(rank, model, 2)

    upcycled = layer_with("built-in", 2)
    for parameter in upcycled.experts.parameters():
        parameter.detach()[1] = parameter[0]
    state = {name: tensor.clone() for name, tensor in upcycled.state_dict().items()}
    save_checkpoint(folder, model := parallelize(upcycled))
    train(rank, model, 2)
    for load in (lambda m: m.load_state_dict(state), lambda m: load_checkpoint(folder, m)):
        load((model := parallelize(layer_with("built-in", 2))).module)
        train(rank, model, 2)

    upcycled.load_state_dict(state)
    with pytest.warns(UserWarning, match="averages their gradients"):
        train(rank, upcycled, 8, lambda: [average(p.grad) for p in upcycled.parameters()])

    experts = nn.ModuleList(nn.Linear(DIM, DIM) for _ in range(2))
    model = parallelize(MoE(DIM, None, 2, experts=experts, dtype=torch.float64))
    experts[rank].load_state_dict(nn.Linear(DIM, DIM).state_dict())
    train(rank, copy.deepcopy(model.module), 2)

    skip_weight_checks(model := parallelize(layer_with("built-in", 2)))
    draw(model.module.experts.w_out)
    train(rank, model, 2, lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.01))

    model = parallelize(nn.Sequential(nn.Embedding(4, DIM, max_norm=0.1), MoE(DIM, 4, 2)))
    add_aux_loss(model, model(torch.tensor([rank])).sum()).backward()


def test_experts_may_start_equal(tmp_path):
    run_ranks(2, equal_on_purpose, tmp_path)


def drifting(rank):
    shard_experts(net := Net())
    for model in (parallelize(Net()), DistributedDataParallel(net)):
        with raises(r"dense.weight differs between ranks \[0, 1\].*clip_grad_norm_"):
            train(rank, model, 2, lambda m=model: nn.utils.clip_grad_norm_(m.parameters(), 0.1))

    experts = (model := parallelize(Net(), 1)).module.layers[1].experts
    with raises("layers.1.experts.w_in differs between ranks"):
        train(rank, model, 2, lambda: experts.w_in.grad.mul_(1 + rank))

    hook = local_sgd.post_localSGD_hook
    model = parallelize(Net(), 1)  # A hook may keep copies apart on purpose.
    model.register_comm_hook(local_sgd.PostLocalSGDState(None, None, 0, False), hook)
    train(rank, model, 2)
    model = parallelize(Net())
    model.register_comm_hook(local_sgd.PostLocalSGDState(None, None, 0), hook)
    with raises("Local SGD averages"):
        train(rank, model, 1)


def test_copies_that_have_drifted_apart():
    run_ranks(2, drifting)


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def reparametrised(rank):
    for change in (
        lambda experts: parametrizations.spectral_norm(experts, "w_in"),
        lambda experts: parametrizations.weight_norm(experts, "w_in", dim=1),
        lambda experts: prune.l1_unstructured(experts, "w_in", 0.5),
    ):
        before, after = layer_with("built-in"), layer_with("built-in")
        shard_experts(after)
        change(before.experts)
        change(after.experts)
        with raises("experts.w_in is reparametrised|must lead with the expert dimension"):
            shard_experts(before)
        with raises("experts.w_in is reparametrised"):
            after(tokens(3, rank))

    whole, layer = layer_with("built-in"), layer_with("built-in")
    shard_experts(layer)
    for each in (whole, layer):
        parametrize.register_parametrization(each.experts, "w_in", Doubled())
    with pytest.warns(UserWarning, match="only if it is element-wise"):
        assert_same(layer(tokens(3, rank)), whole(tokens(3, rank)))

    shard_experts(layer := layer_with("stacked"))
    with raises("weights of all 4 experts, but this rank holds 2"), torch.no_grad():
        torch.func.functional_call(layer, layer_with("stacked").state_dict(), tokens(3, rank))

    norms = nn.ModuleList(nn.SyncBatchNorm(DIM) for _ in range(2))
    shard_experts(layer := MoE(DIM, None, 2, experts=norms, dtype=torch.float64))
    with raises("SyncBatchNorm"):
        layer(tokens(3, rank))


def test_what_would_compute_on_a_part_as_if_it_were_the_whole():
    run_ranks(2, reparametrised)
