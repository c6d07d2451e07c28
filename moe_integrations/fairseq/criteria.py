"""The branches' criteria. They train as the stock ones do, since any criterion gets the auxiliary
loss, but they log `loss` with it and `inner_loss` without."""

import math
from typing import Any

from fairseq.criterions import cross_entropy, register_criterion
from fairseq.criterions import label_smoothed_cross_entropy as smoothed
from fairseq.logging import metrics

from moe_integrations.fairseq.log_keys import total

Outputs = list[dict[str, Any]]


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
