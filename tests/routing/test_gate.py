"""The statistics that the router takes while choosing equal those of the general path."""

import copy

import pytest
import torch

from moe_integrations import MoE, add_aux_loss, routing_stats
from moe_integrations.routing import Router, TopK
from tests.models import DIM, assert_same, loss_of, tokens


class Unfused(TopK):
    """The same rule, which the router does not recognise."""


def step(layer, x, mask, **arguments):
    x = x.clone().requires_grad_()
    loss = add_aux_loss(layer, loss_of(layer(x, mask, **arguments)), scale=30)
    loss.backward()
    return loss.detach(), x.grad, layer.router.weight.grad, routing_stats(layer)


@pytest.mark.parametrize("scores", ["softmax", "sigmoid"])
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("masked", [True, False])
def test_one_operator_equals_the_separate_steps(scores, normalize, masked):
    router = Router(DIM, 5, scores=scores, normalize=normalize, scale=1.5, bias_rate=0.1)
    router.selection_bias.uniform_(-0.2, 0.2)
    fused = MoE(DIM, 3, 5, router=router, z_weight=0.1, capacity_factor=0.9).double()
    general, x = copy.deepcopy(fused), tokens(21, 0)
    general.router.choice = Unfused()
    assert fused.router(x, None, 2).gates is not None
    assert general.router(x, None, 2).gates is None
    mask = x[:, 0] > 0 if masked else None
    assert_same(step(fused, x, mask), step(general, x, mask))


def test_statistics_follow_a_hook_s_ids_and_a_replay_s_mask():
    layer, x = MoE(DIM, 3, 4).double(), tokens(9, 0)
    layer(x, torch.arange(9) < 3, routing=layer.router(x, None, 2))
    assert routing_stats(layer)[""]["counts"].sum() == 6
    layer.router.register_forward_hook(lambda _, __, out: out._replace(ids=out.ids * 0))
    layer(x)
    assert routing_stats(layer)[""]["counts"].tolist() == [18, 0, 0, 0]
