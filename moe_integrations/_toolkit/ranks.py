"""For an adapter that starts ranks, or sends something between them."""

from moe_integrations.collectives.all_to_all import Route, all_to_all, send_rows, start_all_to_all
from moe_integrations.collectives.dtensors import distributed_like, is_dtensor, local, whole
from moe_integrations.collectives.groups import (
    device_of,
    failing_together,
    from_every_rank,
    rank_in,
    require_same,
    size_of,
)
from moe_integrations.collectives.mirrored import mirrored, sum_over_ranks
from moe_integrations.collectives.slices import Slices
from moe_integrations.exchange.placement import Placement
from moe_integrations.parallel.launch import (
    bind_to_numa_node,
    init_distributed,
    launched_ranks,
    local_size,
)
from moe_integrations.parallel.layout import Layout, node_size
