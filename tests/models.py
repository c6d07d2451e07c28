"""A small model in fp64, its data, and its training in one process by the oracle's formulas."""

import functools

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from moe_integrations import MoE
from tests import oracle
from tests.ranks import here

DIM, HIDDEN, EXPERTS = 7, 24, 24
BALANCE_WEIGHT, Z_WEIGHT, MAX_NORM, LR = 0.3, 0.05, 0.5, 0.3
TOKENS = [7, 0, 16, 1, 4, 0, 9, 2]
STEPS, MICRO_BATCHES = 3, 2


class Net(nn.Module):
    """A dense layer, then two MoE layers with residuals."""

    def __init__(self, seed=0, experts=EXPERTS, reentrant=None, **options):
        super().__init__()
        torch.manual_seed(seed)
        options = {"bias": True, "shared_hidden_dim": 3, "dtype": torch.float64} | options
        options = {"balance_weight": BALANCE_WEIGHT, "z_weight": Z_WEIGHT} | options
        self.dense = nn.Linear(DIM, DIM, dtype=options["dtype"])
        self.layers = nn.ModuleList(MoE(DIM, HIDDEN, experts, **options) for _ in range(2))
        self.reentrant = reentrant
        if options.get("device") != "cpu":
            (self.dense if options.get("device") else self).to(here())

    def forward(self, x):
        x = self.dense(x)
        for layer in self.layers:
            if self.reentrant is None:
                x = x + layer(x)
            else:
                x = x + checkpoint(layer, x, use_reentrant=self.reentrant)
        return x


def tokens(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, DIM, dtype=torch.float64, generator=generator).to(here())


def batch(rank, index):
    """Every rank meets every token count, zero included."""
    return tokens(TOKENS[(rank + index) % len(TOKENS)], 100 * index + rank)


def loss_of(y):
    return y.square().sum() / 10


def oracle_net(state, x):
    """(y, the weighted auxiliary loss)"""
    x, aux = x @ state["dense.weight"].T + state["dense.bias"], 0
    for prefix in ("layers.0.", "layers.1."):
        own = {name.removeprefix(prefix): t for name, t in state.items() if name.startswith(prefix)}
        y, balance, z = oracle.moe(own, x)
        x, aux = x + y, aux + BALANCE_WEIGHT * balance + Z_WEIGHT * z
    return x, aux


@functools.cache
def trained_by_the_oracle(ranks, experts=EXPERTS):
    """(weights, norms, auxiliary losses) of SGD on the joined batches, for the mean over ranks."""
    state = {name: nn.Parameter(t) for name, t in Net(experts=experts).state_dict().items()}
    optimizer, norms, auxes = torch.optim.SGD(state.values(), LR, momentum=0.5), [], []
    for step in range(STEPS):
        for index in range(step * MICRO_BATCHES, (step + 1) * MICRO_BATCHES):
            y, aux = oracle_net(state, torch.cat([batch(rank, index) for rank in range(ranks)]))
            ((loss_of(y) / ranks + aux) / MICRO_BATCHES).backward()
            auxes.append(aux.item())
        norms.append(nn.utils.clip_grad_norm_(state.values(), MAX_NORM).item())
        optimizer.step()
        optimizer.zero_grad()
    assert min(norms) > MAX_NORM, "the clipping would not be tested"
    return {name: t.detach() for name, t in state.items()}, norms, auxes


def assert_same(actual, expected, tolerance=1e-10):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, check_device=False)


class Stacked(nn.Module):
    """A user's experts, which take a short cut when there are no rows."""

    def __init__(self, experts):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(experts, DIM, DIM, dtype=torch.float64) / 3)

    def forward(self, rows, counts):
        if not torch.compiler.is_compiling() and len(rows) == 0:
            return rows.new_empty(0, DIM)
        owners = torch.repeat_interleave(counts, output_size=rows.shape[0])
        return torch.einsum("nij,nj->ni", self.weight[owners], rows).tanh()


def listed(experts):
    """A user's experts as a list of modules of different sizes."""
    return nn.ModuleList(
        nn.Sequential(nn.Linear(DIM, 2 + e), nn.Tanh(), nn.Linear(2 + e, DIM)).double()
        for e in range(experts)
    )


def layer_with(kind, experts=4, seed=0, **options):
    """An fp64 layer with "built-in", "stacked" or "listed" experts."""
    torch.manual_seed(seed)
    if kind == "built-in":
        layer = MoE(DIM, HIDDEN, experts, bias=True, dtype=torch.float64, **options)
    else:
        modules = {"stacked": Stacked, "listed": listed}[kind](experts)
        layer = MoE(DIM, None, experts, experts=modules, dtype=torch.float64, **options)
    return layer.to(options.get("device") or here())


KINDS = ["built-in", "stacked", "listed"]


def generated(step, length, seed):
    x = tokens(1, seed)
    for _ in range(length):
        x = torch.cat([x, step(x)[-1:].tanh()])
    return x
