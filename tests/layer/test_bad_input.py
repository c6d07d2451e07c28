"""Each message names the argument and its value."""

import pytest
import torch
from torch import nn

from moe_integrations import MoE, Routing, add_aux_loss
from moe_integrations.routing import GroupLimited, Router

SIZES = {"model_dim": 3, "hidden_dim": 5, "num_experts": 4}
OWN = {"hidden_dim": None, "experts": nn.ModuleList(nn.Identity() for _ in range(4))}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_dim": 0}, "model_dim is 0"),
        ({"hidden_dim": None}, "hidden_dim is None"),
        ({"num_experts": 2.0}, "num_experts is 2.0"),
        ({"num_experts": 2**24 + 1}, "from 1 to 16777216"),
        ({"top_k": 5}, "top_k is 5; it must be from 1 to 4"),
        ({"activation": "swish"}, "activation is 'swish'.*swiglu"),
        ({"backend": "tpu"}, "backend is 'tpu'.*reference"),
        ({"dtype": torch.int32}, "dtype is torch.int32"),
        ({"dropout": 2}, "dropout is 2"),
        ({"capacity_factor": float("nan")}, "capacity_factor is nan"),
        ({"balance_weight": -1}, "balance_weight is -1"),
        ({"balance_scope": "node"}, "balance_scope is 'node'"),
        ({"balance_loss": "load_importance"}, "noise > 0"),
        ({"shared_gate": True}, "needs a shared_hidden_dim"),
        ({"router": Router(3, 5)}, "5 experts; it must be for 3 and 4"),
        ({"router": Router(3, 4), "normalize": True}, "normalize is True"),
        ({"router": Router(3, 4, choice=GroupLimited(2, 1)), "top_k": 3}, "top_k is 3.* 1 to 2"),
        (OWN | {"hidden_dim": 5}, "hidden_dim is 5"),
        (OWN | {"bias": True}, "bias is True"),
        (OWN | {"num_experts": 5}, "has 4 modules; it must have 5"),
    ],
)
def test_when_built(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        MoE(**SIZES | options)


def routing(*ids):
    return Routing(torch.tensor(ids), torch.ones(len(ids), 1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": torch.ones(2, 4)}, r"x has shape \[2, 4\]; it must be \[..., 3\]"),
        ({"x": torch.ones(2, 3).long()}, "x is a torch.int64"),
        ({"x": torch.ones(2, 3).double()}, "x has dtype torch.float64"),
        ({"x": torch.ones(2, 3, device="meta")}, "x is on meta"),
        ({"x": [1.0, 2.0, 3.0]}, "x is a list"),
        ({"mask": torch.ones(2)}, "mask is a torch.float32"),
        ({"mask": torch.ones(2, 1).bool()}, r"mask has shape \[2, 1\]"),
        ({"top_k": 0}, "top_k is 0"),
        ({"capacity_factor": "1"}, "capacity_factor is '1'"),
        ({"router_index": 1}, "router_index is 1"),
        ({"chunks": 9}, "chunks is 9"),
        ({"routing": routing([0], [4])}, "routing.ids holds 4"),
        ({"routing": routing([0], [-2])}, "routing.ids holds -2"),
        ({"routing": routing([0])}, r"routing.ids has shape \[1, 1\]"),
        ({"routing": routing([0.0], [1.0])}, "routing.ids has dtype"),
        ({"routing": routing([0], [1]), "top_k": 1}, "leave out top_k"),
        ({"routing": torch.tensor([[0], [7]])}, "routing.ids holds 7"),
        ({"temperature": 2}, "temperature"),
    ],
)
def test_when_called(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        MoE(**SIZES)(**{"x": torch.ones(2, 3)} | arguments)


def test_the_loss_must_be_one_number():
    with pytest.raises(ValueError, match=r"loss is of shape \[2\]"):
        add_aux_loss(MoE(**SIZES), torch.ones(2))
