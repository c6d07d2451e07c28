"""A 1-bit optimizer averages and clips the gradients itself, so the trainer must not."""

from typing import Any

import torch.distributed as dist
from fairseq.trainer import Trainer
from torch import Tensor

from moe_integrations.fairseq.patches.gradients import expert_norm
from moe_integrations.fairseq.patches.sharding import experts_among, layout_of
from moe_integrations.fairseq.patching import Stock, compresses, patch


@patch(Trainer, "use_distributed_wrapper", when=compresses)
def _no_ddp(*_: Any) -> bool:
    return False


@patch(Trainer, "_build_optimizer", when=compresses)
def _tell_it_the_replicas(stock: Stock, trainer: Trainer) -> None:
    trainer.cfg.common.fp16_no_flatten_grads = True  # Its scales are those of single tensors.
    stock(trainer)
    if layout := layout_of(trainer.get_model()):
        replicas = layout.group("replicas") if layout.replicas > 1 else None
        trainer.optimizer.optimizer._place(experts_among(trainer.optimizer.params), replicas)


@patch(Trainer, "clip_grad_norm", when=compresses)
def _only_measure(_: Stock, trainer: Trainer, clip_norm: float) -> Tensor:
    """The root mean square of the replicas' norms, for the log and the fp16 scaler."""
    layout, ranks = layout_of(trainer.get_model()), trainer.data_parallel_world_size

    def over_ranks(dense: Tensor) -> Tensor:
        square = dense.to(trainer.device).square() / ranks
        if layout:
            square += expert_norm(trainer).square() / layout.replicas
        if ranks > 1:
            dist.all_reduce(square)
        return square.sqrt()

    return trainer.optimizer.clip_grad_norm(0, aggregate_norm_fn=over_ranks)
