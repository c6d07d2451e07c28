"""For an adapter of a trainer: sharding, gradients, state and uneven ranks."""

from moe_integrations.optim import OneBitAdam, OneBitLamb, ZeroOneAdam
from moe_integrations.optim.base import CompressedOptimizer, replicas_agree
from moe_integrations.parallel.fsdp import repair_averaging
from moe_integrations.parallel.gradients import GradientSync, clip_grad_norm_, follower_of
from moe_integrations.parallel.guards import (
    ACCELERATE_ADVICE,
    refuse_mixed_experts,
    refuse_mixing_optimizer,
)
from moe_integrations.parallel.rebalance import rebalance
from moe_integrations.parallel.serve import serve_experts
from moe_integrations.parallel.shard import ADOPTERS, shard_experts
from moe_integrations.parallel.start import materialize
from moe_integrations.parallel.state import (
    full_optimizer_state,
    full_state_dict,
    gathered_like,
    gathered_part,
    model_state,
    own_optimizer_state,
    own_state_dict,
    parameters_of,
)
from moe_integrations.parallel.tensors import TensorShard, held_experts, sharded_layers, whole_sizes
from moe_integrations.parallel.uneven import filler_step, in_step, lend, rows_in
from moe_integrations.parallel.watch import find_wrong_weight, trust_experts
from moe_integrations.parallel.wrap import (
    checked_reduce_dtype,
    fully_shard_model,
    parallelize,
    refuse_dtensors,
    wrap_in_ddp,
)
