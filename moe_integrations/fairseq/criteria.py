"""Any criterion trains with the auxiliary loss, once, and logs what the routers did.

The branches' own criteria differ only in their logs: `loss` includes it, and `inner_loss` not.
"""

import math
from typing import Any

import torch
from fairseq.criterions import cross_entropy, register_criterion
from fairseq.criterions import label_smoothed_cross_entropy as smoothed
from fairseq.logging import metrics
from torch import Tensor, nn

from moe_integrations._patching import Stock
from moe_integrations._toolkit.layers import add_aux_loss, last_aux_loss, routing_stats
from moe_integrations._toolkit.ranks import sum_over_ranks
from moe_integrations.fairseq.layer import MoELayer, config_of, moe_layers

Outputs = list[dict[str, Any]]


def call_with_aux_loss(_: object, stock: Stock, *args: Any, **kwargs: Any) -> Any:
    model: Any = args[0] if args else kwargs.get("model")
    if not moe_layers(model):
        return stock(*args, **kwargs)
    loss, sample_size, logging_output = stock(*args, **kwargs)
    if torch.is_grad_enabled():
        loss = loss + _summed_aux_loss(model, sample_size, loss.device)
    return loss, sample_size, logging_output | _batch_sums(model, sample_size)


def _summed_aux_loss(model: nn.Module, sample_size: Any, device: torch.device) -> Tensor:
    """Collective. fairseq sums its losses over the ranks' samples, and divides by their number.

    The auxiliary loss is one of all ranks, so each weighs it by the mean sample size.
    """
    layer, config = moe_layers(model)[0], config_of(model)
    aux, weight = add_aux_loss(model, torch.zeros((), device=device)), config.moe_gate_loss_wt
    if weight and config.moe_gate_loss_transform == "neg_log":
        aux = -weight * (aux / weight).clamp(min=1e-20).log()
    size = torch.as_tensor(sample_size, device=device).float() * (not layer.idle)
    if layer.placement is not None:
        size = sum_over_ranks(size, layer.placement.group("all"), len(layer.placement.ranks))
    return aux * size


def _reduce_metrics(outputs: Outputs) -> None:
    size = _total(outputs, "sample_size")
    inner_loss = _total(outputs, "loss") / size / math.log(2)
    metrics.log_scalar("inner_loss", inner_loss, size, round=3)
    whole = [
        o | {"loss": o["loss"] + o["moe_losses"][0]} if "moe_losses" in o else o for o in outputs
    ]
    smoothed.LabelSmoothedCrossEntropyCriterion.reduce_metrics(whole)


@register_criterion("moe_cross_entropy", dataclass=cross_entropy.CrossEntropyCriterionConfig)
class MoECrossEntropyCriterion(cross_entropy.CrossEntropyCriterion):
    @staticmethod
    def reduce_metrics(logging_outputs: Outputs) -> None:
        _reduce_metrics([one | {"nll_loss": one.get("loss", 0)} for one in logging_outputs])


@register_criterion(
    "moe_label_smoothed_cross_entropy", dataclass=smoothed.LabelSmoothedCrossEntropyCriterionConfig
)
class MoELabelSmoothedCrossEntropyCriterion(smoothed.LabelSmoothedCrossEntropyCriterion):
    reduce_metrics = staticmethod(_reduce_metrics)


# The `moe` branch's log keys. A batch gives sums, which fairseq adds up over the ranks.

_SUMS = ("moe_size", "moe_losses", "moe_batches", "moe_choices", "moe_exchange_ms")
_BY_CHOICE = (
    "overflow_expert{}",
    "expert{}_balance_top",
    "expert{}_balance_bottom",
    "unused_expert{}_count",
)


def _batch_sums(model: nn.Module, sample_size: Any) -> dict[str, Any]:
    """Entries for a criterion's logging output, about this rank's last batch."""
    layers, config = moe_layers(model), config_of(model)
    ours = [layer for layer in layers if isinstance(layer, MoELayer)]
    stats = [routing_stats(layer).get("") for layer in layers]  # LayerDrop may have skipped some.
    if not (seen := [entry for entry in stats if entry is not None]):
        return {}
    gate = torch.stack([entry["losses"]["balance"] for entry in seen]).sum()
    if config.moe_gate_loss_combine_method == "average":
        gate = gate / len(layers)
    auxiliary: Any = last_aux_loss(model)
    if config.moe_gate_loss_transform == "neg_log":
        gate = -gate.clamp(min=1e-20).log()
        auxiliary = config.moe_gate_loss_wt * gate
    entropy = torch.stack([entry["entropy"] for entry in seen]).mean()
    sums = {
        "moe_size": sample_size,
        "moe_losses": torch.stack([auxiliary, gate, entropy]) * sample_size,
        "moe_batches": 1,
    }
    if choices := [layer.choices for layer in ours if layer.choices is not None]:
        sums["moe_choices"] = _by_choice(*torch.stack(choices).double().unbind(1))
    if config.record_a2a_perf_stats:
        sums["moe_exchange_ms"] = 1e3 * sum(one.exchange_seconds for one in ours) / len(ours)
    return sums


def _by_choice(made: Tensor, dropped: Tensor) -> Tensor:
    """Counts [layers, choices, E] -> [choices, 4], the mean over layers of `_BY_CHOICE`."""
    total = made.sum(-1, keepdim=True).clamp(min=1)
    shares, fifth = (100 * made / total).sort(-1).values, math.ceil(made.shape[-1] / 5)
    columns = (100 * dropped / total, shares[..., -fifth:], shares[..., :fifth], made == 0)
    return torch.stack([column.sum(-1) for column in columns], -1).mean(0)


def _total(outputs: Outputs, key: str) -> Any:
    return sum(output.get(key, 0) for output in outputs)


def log_routing(_: object, stock: Stock, outputs: Outputs, criterion: Any) -> None:
    if isinstance(criterion, MoECrossEntropyCriterion | MoELabelSmoothedCrossEntropyCriterion):
        stock(outputs, criterion)
    else:  # wav2vec's logs each entry that it does not know as a number.
        stock([{k: v for k, v in one.items() if k not in _SUMS} for one in outputs], criterion)
    size, batches = _total(outputs, "moe_size"), _total(outputs, "moe_batches")
    if not size:
        return
    _, gate, entropy = (_total(outputs, "moe_losses") / size).tolist()
    metrics.log_scalar("moe_gate_loss", gate, size, round=8)
    metrics.log_scalar("entropy_gating", entropy, size, round=3)
    if torch.is_tensor(choices := _total(outputs, "moe_choices")):
        for choice, values in enumerate((choices / batches).tolist(), start=1):
            for key, value in zip(_BY_CHOICE, values, strict=True):
                metrics.log_scalar(key.format(choice), value, batches, round=3)
    if milliseconds := _total(outputs, "moe_exchange_ms"):
        metrics.log_scalar("all_to_all_cpu_time_ms", milliseconds / batches, batches, round=3)
