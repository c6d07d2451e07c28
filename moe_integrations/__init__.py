"""A Mixture-of-Experts layer that gives the answer of one process on any number of ranks."""

from moe_integrations.layer.aux_loss import add_aux_loss, aux_loss_in_backward
from moe_integrations.layer.moe import MoE
from moe_integrations.layer.observe import (
    balance_on_step,
    end_balance_step,
    record_routing,
    routing_stats,
)
from moe_integrations.parallel.gradients import clip_grad_norm_
from moe_integrations.parallel.launch import init_distributed
from moe_integrations.parallel.layout import Layout
from moe_integrations.parallel.quantize import dequantize_experts, quantize_experts
from moe_integrations.parallel.rebalance import expert_ranks, rebalance_experts
from moe_integrations.parallel.serve import serve_experts
from moe_integrations.parallel.shard import shard_experts
from moe_integrations.parallel.state import full_state_dict
from moe_integrations.parallel.uneven import EvenBatches
from moe_integrations.parallel.watch import skip_weight_checks
from moe_integrations.parallel.wrap import parallelize
from moe_integrations.routing import Routing

__all__ = [
    "EvenBatches",
    "Layout",
    "MoE",
    "Routing",
    "add_aux_loss",
    "aux_loss_in_backward",
    "balance_on_step",
    "clip_grad_norm_",
    "dequantize_experts",
    "end_balance_step",
    "expert_ranks",
    "full_state_dict",
    "init_distributed",
    "parallelize",
    "quantize_experts",
    "rebalance_experts",
    "record_routing",
    "routing_stats",
    "serve_experts",
    "shard_experts",
    "skip_weight_checks",
]
