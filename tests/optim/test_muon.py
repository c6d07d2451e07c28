import pytest
import torch
from torch import nn

from moe_integrations import (
    add_aux_loss,
    full_state_dict,
    parallelize,
    rebalance_experts,
    shard_experts,
)
from moe_integrations.checkpoint import load_checkpoint, save_checkpoint
from moe_integrations.optim import Muon
from tests import models
from tests.models import Net, assert_same, batch, loss_of
from tests.parallel.layouts import layout, skewed_loads
from tests.ranks import run_ranks

STEPS, RATE = 4, 0.05


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")
@pytest.mark.parametrize("shape", [(3, 12, 5), (3, 5, 12), (7, 4)])
@pytest.mark.parametrize("options", [{}, {"adjust_lr_fn": "match_rms_adamw", "nesterov": False}])
def test_each_expert_takes_the_steps_of_torchs_muon(shape, options):
    stack, vector = nn.Parameter(torch.randn(shape)), nn.Parameter(torch.randn(4))
    matrices = [nn.Parameter(one.clone()) for one in stack.detach().view(-1, *shape[-2:])]
    their_vector, start = nn.Parameter(vector.detach().clone()), stack.detach().clone()
    ours = Muon([stack, vector], RATE, ns_dtype=torch.bfloat16, **options)
    adam = torch.optim.AdamW([their_vector], RATE, (0.9, 0.95), weight_decay=0.1)
    theirs = torch.optim.Muon(matrices, RATE, **options)
    for _ in range(3):
        stack.grad, vector.grad = torch.randn(shape), torch.randn(4)
        stack.grad[0] *= 100  # A norm over the whole stack would starve the others.
        their_vector.grad = vector.grad.clone()
        for matrix, grad in zip(matrices, stack.grad.view(-1, *shape[-2:]), strict=True):
            matrix.grad = grad.clone()
        for optimizer in (ours, adam, theirs):
            optimizer.step()
    expected = torch.stack(matrices).view(shape) - start
    assert (stack - start - expected).norm() < 0.03 * expected.norm()  # Both round to bf16.
    torch.testing.assert_close(vector, their_vector)


def by_singular_values(matrix):
    """What five Newton-Schulz steps do, without their products."""
    u, s, vh = torch.linalg.svd(matrix / matrix.norm().clamp(min=1e-7), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    return u * s @ vh * max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5


def is_matrix(name):
    return "bias" not in name


def trained_by_the_oracle(ranks):
    state = {name: nn.Parameter(t) for name, t in Net().state_dict().items()}
    momenta = {n: torch.zeros_like(p) for n, p in state.items() if is_matrix(n) and p.ndim > 1}
    rest = [{"params": [p for name, p in state.items() if name not in momenta]}]
    adam = torch.optim.AdamW(rest, RATE, (0.9, 0.95), 1e-3, 0.1)
    for step in range(STEPS):
        y, aux = models.oracle_net(state, torch.cat([batch(rank, step) for rank in range(ranks)]))
        (loss_of(y) / ranks + aux).backward()
        adam.step()
        for name, momentum in momenta.items():
            p = state[name]
            update = p.grad.lerp(momentum.lerp_(p.grad, 0.05), 0.95).view(-1, *p.shape[-2:])
            update = torch.stack([by_singular_values(one) for one in update]).view_as(p)
            p.data = (1 - RATE * 0.1) * p.data - RATE * update
        for p in state.values():
            p.grad = None
    return {name: t.detach() for name, t in state.items()}


def train_move_save_resume(rank, options, folder):
    for seed, steps in enumerate([range(2), range(2, STEPS)]):
        model = parallelize(Net(seed), **options)
        groups = [
            {
                "params": [p for n, p in model.named_parameters() if is_matrix(n) == use],
                "use_muon": use,
            }
            for use in (True, False)
        ]
        optimizer = Muon(groups, RATE, adamw_eps=1e-3)
        if seed:
            load_checkpoint(folder, model, optimizer)
        for step in steps:
            add_aux_loss(model, loss_of(model(batch(rank, step)))).backward()
            optimizer.step()
            optimizer.zero_grad()
            rebalance_experts(model, optimizer, loads=skewed_loads(model, step))
        save_checkpoint(folder, model, optimizer)
    return full_state_dict(model)


LAYOUTS = [layout(2, 2), layout(2, 1, 2), layout(4, 2, fsdp=True), layout(4, 1, 2, fsdp=True)]


@pytest.mark.slow_except(*(name for *_, name in LAYOUTS[:2]))
@pytest.mark.parametrize(("ranks", "options"), [pytest.param(*c[:2], id=c[2]) for c in LAYOUTS])
def test_it_equals_one_process_across_moves_and_a_checkpoint(ranks, options, tmp_path):
    state, *_ = run_ranks(ranks, train_move_save_resume, options, tmp_path / "saved")
    assert_same(state, trained_by_the_oracle(ranks), 1e-7)


def with_biases(_):
    shard_experts(layer := models.MoE(4, 4, 4, bias=True))
    add_aux_loss(layer, layer(torch.randn(3, 4)).sum()).backward()
    before = [p.detach().clone() for p in layer.parameters()]
    with pytest.raises(ValueError, match="a vector for each expert"):
        Muon(layer.parameters()).step()
    assert_same(list(layer.parameters()), before, 0)


def test_it_refuses_to_mix_the_biases_of_one_ranks_experts():
    run_ranks(2, with_biases)


@pytest.mark.parametrize("bad", [{"lr": -1}, {"momentum": 1}, {"betas": (0.9, 2)}, {"ns_steps": 0}])
def test_bad_options_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        Muon([nn.Parameter(torch.ones(2, 2))], **bad)
