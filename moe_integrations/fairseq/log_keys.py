"""The `moe` branch's log keys. A batch gives sums, which fairseq adds up over ranks."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from fairseq.logging import metrics
from torch import Tensor

from moe_integrations.fairseq.layer import MoELayer
from moe_integrations.layer.observe import routing_stats

_BY_CHOICE = (
    "overflow_expert{}",
    "expert{}_balance_top",
    "expert{}_balance_bottom",
    "unused_expert{}_count",
)


def batch_sums(layers: Sequence[MoELayer], sample_size: Any) -> dict[str, Any]:
    """Entries for a criterion's logging output, about this rank's last batch."""
    config = layers[0].config
    stats = [routing_stats(layer).get("") for layer in layers]  # LayerDrop may have skipped some.
    if not (seen := [entry for entry in stats if entry is not None]):
        return {}
    gate = torch.stack([entry["losses"]["balance"] for entry in seen]).sum()
    if config.moe_gate_loss_combine_method == "average":
        gate = gate / len(layers)
    if config.moe_gate_loss_transform == "neg_log":
        gate = -gate.clamp(min=1e-20).log()
    z = sum(entry["losses"].get("z", 0) for entry in seen)
    entropy = torch.stack([entry["entropy"] for entry in seen]).mean()
    auxiliary = config.moe_gate_loss_wt * gate + config.moe_z_loss_wt * z
    sums = {
        "moe_size": sample_size,
        "moe_losses": torch.stack([auxiliary, gate, entropy]) * sample_size,
        "moe_batches": 1,
    }
    if choices := [layer.choices for layer in layers if layer.choices is not None]:
        sums["moe_choices"] = _by_choice(*torch.stack(choices).double().unbind(1))
    if config.record_a2a_perf_stats:
        sums["moe_exchange_ms"] = 1e3 * sum(one.exchange_seconds for one in layers) / len(layers)
    return sums


def _by_choice(made: Tensor, dropped: Tensor) -> Tensor:
    """Counts [layers, choices, E] -> [choices, 4], the mean over layers of `_BY_CHOICE`."""
    total = made.sum(-1, keepdim=True).clamp(min=1)
    shares, fifth = (100 * made / total).sort(-1).values, math.ceil(made.shape[-1] / 5)
    columns = (100 * dropped / total, shares[..., -fifth:], shares[..., :fifth], made == 0)
    return torch.stack([column.sum(-1) for column in columns], -1).mean(0)


def total(logging_outputs: Sequence[dict[str, Any]], key: str) -> Any:
    return sum(output.get(key, 0) for output in logging_outputs)


def log(logging_outputs: Sequence[dict[str, Any]]) -> None:
    size, batches = total(logging_outputs, "moe_size"), total(logging_outputs, "moe_batches")
    _, gate, entropy = (total(logging_outputs, "moe_losses") / size).tolist()
    metrics.log_scalar("moe_gate_loss", gate, size, round=8)
    metrics.log_scalar("entropy_gating", entropy, size, round=3)
    if torch.is_tensor(choices := total(logging_outputs, "moe_choices")):
        for choice, values in enumerate((choices / batches).tolist(), start=1):
            for key, value in zip(_BY_CHOICE, values, strict=True):
                metrics.log_scalar(key.format(choice), value, batches, round=3)
    if milliseconds := total(logging_outputs, "moe_exchange_ms"):
        metrics.log_scalar("all_to_all_cpu_time_ms", milliseconds / batches, batches, round=3)
