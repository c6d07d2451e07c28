"""The trainer spreads the experts over its ranks, and keeps DDP from mixing them."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from fairseq import models
from fairseq.trainer import Trainer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from moe_integrations.collectives.groups import size_of
from moe_integrations.fairseq.config import MoEConfig, Refused
from moe_integrations.fairseq.layer import moe_layers, tag_experts
from moe_integrations.fairseq.patches.refusals import refuse_flags
from moe_integrations.fairseq.patching import Stock, patch
from moe_integrations.parallel.layout import Layout
from moe_integrations.parallel.shard import shard_experts
from moe_integrations.parallel.start import materialize


def layout_of(model: nn.Module) -> Layout | None:
    layout = next((layer.placement for layer in moe_layers(model)), None)
    return layout if isinstance(layout, Layout) else None


def experts_among(parameters: Iterable[Tensor]) -> list[Any]:
    """Those with fairseq's tag, which it hands on to its fp32 copies."""
    return [parameter for parameter in parameters if hasattr(parameter, "expert")]


@patch(Trainer, "__init__", when=lambda self, cfg, task, model, *_, **__: moe_layers(model))
def _shard(
    stock: Stock, trainer: Trainer, cfg: Any, task: Any, model: nn.Module, *args: Any, **kwargs: Any
) -> None:
    refuse_flags(cfg)
    cfg.common.fp16_no_flatten_grads = True  # One flat copy could not be told apart or resharded.
    config = moe_layers(model)[0].config
    try:
        if size_of(None) > 1:
            _spread(model, config)
        elif config.moe_expert_parallel > 1 or config.moe_expert_slices > 1:
            raise ValueError("there is one rank; raise --distributed-world-size")
        else:
            for parameter in experts_among(model.parameters()):
                del parameter.expert  # In one process they are parameters like any other.
    except ValueError as error:
        raise Refused(f"--moe-expert-parallel and --moe-expert-slices: {error}") from error
    stock(trainer, cfg, task, model, *args, **kwargs)


def _spread(model: nn.Module, config: MoEConfig) -> None:
    layout = shard_experts(
        model,
        config.moe_expert_parallel or "auto",
        config.moe_expert_slices,
        slice_mode=config.moe_slice_mode,
        chunks=config.moe_chunks,
        two_level=config.moe_two_level,
    )
    materialize(model, torch.device("cpu"), layout.group("all"))
    tag_experts(model)  # Allocating has cleared the tags.
    if config.moe_normalize_expert_grad == "sqrt_world_size":
        # The branch counts the ranks with different experts in its one layout, so we do as well.
        factor = math.sqrt(min(len(layout.ranks), config.moe_expert_count))
        for layer in moe_layers(model):
            layer.exchange.grad_scale *= factor  # type: ignore[attr-defined]


@patch(models, "DistributedFairseqModel", when=lambda args, model, *_, **__: layout_of(model))
def _sync_replicas(stock: Stock, args: Any, model: nn.Module, *others: Any, **kwargs: Any) -> Any:
    wrapped, layout = stock(args, model, *others, **kwargs), layout_of(model)
    for module in wrapped.modules():
        if layout and isinstance(module, DistributedDataParallel):
            layout.sync_replicas(module)
    return wrapped
