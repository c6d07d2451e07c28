"""Any criterion trains with the auxiliary loss, once, and logs what the routers did.

The branches' own criteria differ only in their logs: `loss` includes it, and `inner_loss` not.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from fairseq.criterions import cross_entropy, register_criterion
from fairseq.criterions import label_smoothed_cross_entropy as smoothed
from fairseq.logging import metrics
from torch import Tensor, nn

from moe_integrations._patching import Stock
from moe_integrations.fairseq import log_keys
from moe_integrations.fairseq.layer import moe_layers
from moe_integrations.fairseq.log_keys import total
from moe_integrations.layer.aux_loss import add_aux_loss

Outputs = list[dict[str, Any]]


def call_with_aux_loss(_: object, stock: Stock, *args: Any, **kwargs: Any) -> Any:
    model: Any = args[0] if args else kwargs.get("model")
    if not (layers := moe_layers(model)):
        return stock(*args, **kwargs)
    loss, sample_size, logging_output = stock(*args, **kwargs)
    if torch.is_grad_enabled():
        loss = loss + _summed_aux_loss(model, sample_size, loss.device)
    return loss, sample_size, logging_output | log_keys.batch_sums(layers, sample_size)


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


def log_routing(_: object, stock: Stock, logging_outputs: Outputs, criterion: Any) -> None:
    stock(logging_outputs, criterion)
    if total(logging_outputs, "moe_size"):
        log_keys.log(logging_outputs)


def _reduce_metrics(outputs: Outputs) -> None:
    size = total(outputs, "sample_size")
    inner_loss = total(outputs, "loss") / size / math.log(2)
    metrics.log_scalar("inner_loss", inner_loss, size, round=3)
    whole = [
        o | {"loss": o["loss"] + o["moe_losses"][0]} if "moe_losses" in o else o for o in outputs
    ]
    smoothed.LabelSmoothedCrossEntropyCriterion.reduce_metrics(whole)


@register_criterion("moe_cross_entropy", dataclass=cross_entropy.CrossEntropyCriterionConfig)
class MoECrossEntropyCriterion(cross_entropy.CrossEntropyCriterion):
    @staticmethod
    def reduce_metrics(logging_outputs: Outputs) -> None:
        _reduce_metrics(
            [output | {"nll_loss": output.get("loss", 0)} for output in logging_outputs]
        )


@register_criterion(
    "moe_label_smoothed_cross_entropy", dataclass=smoothed.LabelSmoothedCrossEntropyCriterionConfig
)
class MoELabelSmoothedCrossEntropyCriterion(smoothed.LabelSmoothedCrossEntropyCriterion):
    reduce_metrics = staticmethod(_reduce_metrics)
