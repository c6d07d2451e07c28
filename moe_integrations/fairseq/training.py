"""Sharding, gradients and dummy batches: the steps that trainer.py puts into fairseq's trainer.

fairseq itself leaves the experts out of its all-reduce, its clipping norm and its overflow check.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from fairseq.trainer import Trainer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from moe_integrations._patching import Around, Stock, patch
from moe_integrations._toolkit.layers import SHARD_KEY
from moe_integrations._toolkit.ranks import Layout, size_of
from moe_integrations._toolkit.training import (
    GradientSync,
    filler_step,
    materialize,
    rebalance,
    serve_experts,
    shard_experts,
)
from moe_integrations.fairseq.config import MoEConfig, Refused
from moe_integrations.fairseq.layer import config_of, moe_layers, tag_experts
from moe_integrations.fairseq.optimizers import ONE_BIT_OPTIMIZERS


def is_sharded(trainer: Trainer) -> bool:
    return trainer.data_parallel_world_size > 1 and bool(moe_layers(trainer.get_model()))


def compresses(trainer: Trainer) -> bool:
    return getattr(trainer.cfg.optimizer, "_name", None) in ONE_BIT_OPTIMIZERS


def layout_of(model: nn.Module) -> Layout | None:
    layout = next((layer.placement for layer in moe_layers(model)), None)
    return layout if isinstance(layout, Layout) else None


def _experts_among(parameters: Iterable[Tensor]) -> list[Any]:
    """Those with fairseq's tag, which it hands on to its fp32 copies."""
    return [parameter for parameter in parameters if hasattr(parameter, "expert")]


def shard(model: nn.Module) -> None:
    """Collective. Spreads the experts over the ranks, as the flags say."""
    config = config_of(model)
    try:
        if size_of(None) > 1:
            _spread(model, config)
        elif config.moe_expert_parallel > 1 or config.moe_expert_slices > 1:
            raise ValueError("there is one rank; raise --distributed-world-size")
        else:
            for parameter in _experts_among(model.parameters()):
                del parameter.expert  # In one process they are parameters like any other.
    except ValueError as error:
        raise Refused(f"--moe-expert-parallel and --moe-expert-slices: {error}") from error


def _spread(model: nn.Module, config: MoEConfig) -> None:
    layout = shard_experts(model, **config.layout_options)
    materialize(model, torch.device("cpu"), layout.group("all"))
    tag_experts(model)  # Allocating has cleared the tags.
    if config.moe_normalize_expert_grad == "sqrt_world_size":
        GradientSync(model).use_sqrt_scale()


def rebalance_if_due(trainer: Trainer) -> None:
    """Collective. fairseq's fp32 copies, of the weights and of their average, move too."""
    model = trainer.get_model()
    every = config_of(model).moe_rebalance_every
    if not every or trainer.get_num_updates() % every:
        return
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    pairs = zip(weights, trainer.optimizer.params, strict=False)
    copies = {weight: [copy] for weight, copy in pairs if copy is not weight}
    averages = trainer.ema.fp32_params if trainer.cfg.ema.store_ema else {}
    own = trainer.ema.model.state_dict(keep_vars=True) if averages else {}
    copies |= {tensor: [averages[name]] for name, tensor in own.items() if name in averages}
    rebalance(model, trainer.optimizer.optimizer, None, copies)
    if averages:
        averages |= {n: t for n, t in model.state_dict().items() if n.endswith(SHARD_KEY)}


def wrap_in_ddp(stock: Stock, args: Any, model: nn.Module, *others: Any, **kwargs: Any) -> Any:
    wrapped, layout = stock(args, model, *others, **kwargs), layout_of(model)
    for module in wrapped.modules():
        if layout and isinstance(module, DistributedDataParallel):
            layout.sync_replicas(module)
    return wrapped


def tell_optimizer_the_replicas(trainer: Trainer) -> None:
    """A 1-bit optimizer may hold fp32 copies, so it cannot find the experts in the model."""
    if layout := layout_of(trainer.get_model()):
        replicas = layout.group("replicas") if layout.replicas > 1 else None
        trainer.optimizer.optimizer._place(_experts_among(trainer.optimizer.params), replicas)


def train_on_batch(_: object, stock: Stock, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
    """A task's `train_step`. A dummy batch routes no token, and has size 0."""
    if not kwargs.get("ignore_grad") or "model" not in kwargs:
        return stock(*args, **kwargs)
    with filler_step(kwargs["model"]):
        loss, sample_size, output = stock(*args, **kwargs)
    return loss, _nothing(sample_size), {key: _nothing(value) for key, value in output.items()}


def _nothing(value: Any) -> Any:
    return torch.zeros_like(value) if torch.is_tensor(value) else type(value)()


def all_reduce_grads(legacy_ddp: Any, stock: Stock) -> None:
    stock()
    if not legacy_ddp.accumulate_grads:
        GradientSync(legacy_ddp).average_replicas(_experts_among(legacy_ddp.parameters()))


def clip_grad_norm(trainer: Trainer, stock: Stock, clip_norm: float) -> Tensor:
    """The fp16 scaler looks for an overflow in this norm, so all ranks must find the same."""
    if not (compresses(trainer) or is_sharded(trainer)):
        return stock(clip_norm)
    sync, optimizer = GradientSync(trainer.get_model()), trainer.optimizer
    norm = sync.norm_with_experts
    if compresses(trainer):  # A 1-bit optimizer clips by itself, so here the norm is only measured.
        norm, clip_norm = sync.norm_before_averaging, 0
    elif trainer.cfg.common.amp:  # torch's scaler looks at each rank's gradients instead.
        sync.spread_overflow([optimizer.optimizer])
    whole_norm = functools.partial(norm, experts=_experts_among(optimizer.params))
    return optimizer.clip_grad_norm(clip_norm, aggregate_norm_fn=whole_norm)


def valid_step(trainer: Trainer, stock: Stock, sample: Any, raise_oom: bool = False) -> Any:
    """With --eval-bleu, each rank decodes for as long as its own sentences take."""

    def served(_: object, step: Stock, *args: Any, **kwargs: Any) -> Any:
        with serve_experts(trainer.model):
            return step(*args, **kwargs)

    with patch(trainer.task, valid_step=Around(served)):
        return stock(sample, raise_oom=True)
