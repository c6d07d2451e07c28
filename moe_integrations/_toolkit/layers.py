"""For an adapter that builds a layer of experts, or reads one."""

from moe_integrations.exchange.exchange import Exchange, scale_gradient
from moe_integrations.exchange.handshake import Handshake
from moe_integrations.exchange.host import keep_on_host, where_experts_are
from moe_integrations.exchange.options import (
    MAX_CHUNKS,
    LayoutOptions,
    check_call_options,
    takes_layout_options,
)
from moe_integrations.experts.expert_map import Shard, ShardSpec
from moe_integrations.experts.lora import Updates
from moe_integrations.experts.mlp import (
    MLP,
    Parameters,
    for_slices,
    quantized_parameters,
    unfused_rows,
    updated_mlp,
)
from moe_integrations.experts.quantization import (
    VERSION,
    hold_codes,
    quantization_of,
    shape_of_weight,
    show_shapes,
)
from moe_integrations.layer.adapters import (
    active_updates,
    check_adapter,
    is_adapter,
    merge_into_shard,
)
from moe_integrations.layer.aux_loss import add_aux_loss, layers_under, weighted_later
from moe_integrations.layer.base import (
    SHARD_KEY,
    ExpertLayer,
    ShardableLayer,
    keep_own_shard,
    layers_in,
    mark_shard,
)
from moe_integrations.layer.moe import MoE
from moe_integrations.layer.observe import (
    OBSERVERS,
    RoutedLayer,
    balance_on_step,
    end_balance_step,
    last_aux_loss,
    routed_layers,
    routing_stats,
)
from moe_integrations.ops.expert_mlp import expert_mlp
from moe_integrations.ops.gate import precise_linear
from moe_integrations.ops.library import autocast, autocast_dtype, spelt_out
from moe_integrations.ops.tokens import (
    checked_ids,
    combine,
    count,
    gather,
    route,
    sort,
    top_k,
    without_spare_rows,
)
from moe_integrations.parallel.quantize import (
    LIBRARIES,
    Library,
    Matrices,
    matrices_in,
    require_finite,
    settle,
)
from moe_integrations.routing.balance import Balance
from moe_integrations.routing.choice import ExpertChoice, GroupLimited, TopK, seats
from moe_integrations.routing.record import Routing, top_scores, with_ids
from moe_integrations.routing.routers import (
    CosineRouter,
    Router,
    chance_of_choice,
    cosine_logits,
    with_noise,
)
