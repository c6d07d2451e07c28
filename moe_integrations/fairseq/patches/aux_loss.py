"""Any criterion gets the auxiliary loss, once, and logs what the routers did."""

from typing import Any

import torch
import torch.distributed as dist
from fairseq.criterions import FairseqCriterion
from fairseq.tasks import FairseqTask
from fairseq.trainer import Trainer
from torch import Tensor, nn

from moe_integrations.fairseq import log_keys
from moe_integrations.fairseq.layer import moe_layers
from moe_integrations.fairseq.patching import Stock, has_experts, patch
from moe_integrations.layer.aux_loss import add_aux_loss, end_balance_step


@patch(FairseqCriterion, "__call__", when=lambda self, model=None, *_, **__: moe_layers(model))
def _add_aux_loss(stock: Stock, criterion: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    loss, sample_size, logging_output = stock(criterion, model, *args, **kwargs)
    if torch.is_grad_enabled():
        loss = loss + _summed_aux_loss(model, sample_size, loss.device)
    return loss, sample_size, logging_output | log_keys.batch_sums(moe_layers(model), sample_size)


def _summed_aux_loss(model: nn.Module, sample_size: Any, device: torch.device) -> Tensor:
    """Collective. fairseq sums its losses over the ranks' samples, and divides by their number.

    The auxiliary loss is one of all ranks, so each weighs it by the mean sample size.
    """
    layer = moe_layers(model)[0]
    aux, weight = add_aux_loss(model, torch.zeros((), device=device)), layer.config.moe_gate_loss_wt
    if weight and layer.config.moe_gate_loss_transform == "neg_log":
        aux = -weight * (aux / weight).clamp(min=1e-20).log()
    size = torch.as_tensor(sample_size, device=device).float() * (not layer.idle)
    if layer.placement is not None:
        dist.all_reduce(size, group=layer.placement.group("all"))
        size /= len(layer.placement.ranks)
    return aux * size


@patch(FairseqTask, "reduce_metrics")
def _log_routing(stock: Stock, task: Any, logging_outputs: Any, criterion: Any) -> None:
    stock(task, logging_outputs, criterion)
    if log_keys.total(logging_outputs, "moe_size"):
        log_keys.log(logging_outputs)


@patch(Trainer, "train_step", when=has_experts)
def _end_balance_step(stock: Stock, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    logging_output = stock(trainer, *args, **kwargs)
    end_balance_step(trainer.get_model())
    return logging_output
