"""Training in two halves, with a checkpoint between them."""

import torch
from torch import nn

from moe_integrations import add_aux_loss, balance_on_step, full_state_dict, parallelize
from moe_integrations.checkpoint import load_checkpoint, save_checkpoint
from moe_integrations.routing import Router
from tests.models import DIM, layer_with, loss_of, tokens
from tests.ranks import here


def build(kind, seed):
    torch.manual_seed(seed)
    router = Router(DIM, 12, bias_rate=0.02, dtype=torch.float64)
    model = nn.Sequential(nn.Linear(DIM, DIM).double(), layer_with(kind, 12, seed, router=router))
    return model.to(here())


def optimizers_of(model, lr):
    named = dict(model.named_parameters())
    experts = [named.pop(name) for name in list(named) if "experts" in name]
    groups = [{"params": experts[:1]}, {"params": experts[1:], "lr": lr / 2}]
    return [torch.optim.AdamW(groups, lr), torch.optim.SGD(named.values(), lr, momentum=0.9)]


def train(model, optimizers, steps, rank=0, ranks=1):
    with balance_on_step(model, optimizers[0]):
        for step in steps:
            x = tokens(13, step).tensor_split(ranks)[rank]
            add_aux_loss(model, ranks * loss_of(model(x))).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()


def first_half(rank, ranks, kind, options, path):
    model = parallelize(build(kind, 0), **options)
    train(model, optimizers := optimizers_of(model, 0.05), range(2), rank, ranks)
    saving = save_checkpoint(path, model, optimizers, extra={"step": 2 + rank}, background=True)
    train(model, optimizers, range(7, 9), rank, ranks)  # Not part of it.
    saving.result()


def second_half(rank, ranks, kind, options, path):
    model = build(kind, 1) if options is None else parallelize(build(kind, 1), **options)
    extra = load_checkpoint(path, model, optimizers := optimizers_of(model, 9.0))
    train(model, optimizers, range(extra["step"], 4), rank, ranks)
    return full_state_dict(model)
