"""fairseq leaves the experts out of its all-reduce, its clipping norm and its overflow check."""

from typing import Any

import torch
import torch.distributed as dist
from fairseq.distributed import LegacyDistributedDataParallel
from fairseq.trainer import Trainer
from torch import Tensor

from moe_integrations.fairseq.patches.sharding import experts_among, layout_of
from moe_integrations.fairseq.patching import Stock, is_sharded, patch
from moe_integrations.parallel.clip import norm_over
from moe_integrations.parallel.overflow import spread_overflow


@patch(LegacyDistributedDataParallel, "all_reduce_grads")
def _average_replicas(stock: Stock, ddp: Any) -> None:
    stock(ddp)
    layout = layout_of(ddp)
    if layout is None or layout.replicas == 1 or ddp.accumulate_grads:
        return
    grads = [
        p.grad.div_(layout.replicas) for p in experts_among(ddp.parameters()) if p.requires_grad
    ]
    for work in [dist.all_reduce(g, group=layout.group("replicas"), async_op=True) for g in grads]:
        work.wait()


@patch(Trainer, "clip_grad_norm", when=is_sharded)
def _count_experts_in_norm(_: Stock, trainer: Trainer, clip_norm: float) -> Tensor:
    """The fp16 scaler looks for an overflow in this norm, so all ranks find the same."""
    layout: Any = layout_of(trainer.get_model())

    def with_experts(dense: Tensor) -> Tensor:
        experts = norm_over([layout.group("exchange")], expert_norm(trainer), 2.0)
        return experts.hypot(dense.to(experts))  # With --cpu too, fairseq's is on any GPU.

    if trainer.cfg.common.amp:  # torch's scaler looks at each rank's gradients instead.
        spread_overflow(trainer.get_model(), [trainer.optimizer.optimizer])
    return trainer.optimizer.clip_grad_norm(clip_norm, aggregate_norm_fn=with_experts)


def expert_norm(trainer: Trainer) -> Tensor:
    """Of this rank's experts' gradients."""
    grads = (p.grad for p in experts_among(trainer.optimizer.params) if p.grad is not None)
    norms = [grad.norm(dtype=torch.float32) for grad in grads]
    return torch.stack([torch.zeros((), device=trainer.device), *norms]).norm()
