"""Opens whole modules that `torch.save` pickled with the first release. They name its modules."""

import sys
from collections import namedtuple
from types import ModuleType
from typing import Any

from moe_integrations.exchange.exchange import Exchange
from moe_integrations.exchange.handshake import Handshake
from moe_integrations.exchange.options import LayoutOptions
from moe_integrations.experts.expert_map import Shard, ShardSpec


class Fields:
    """Stands for a class that is gone, and keeps the fields of its instance."""

    def __new__(cls, *_: object) -> Any:
        return super().__new__(cls)


Transport = namedtuple("Transport", ["chunks", "slice_mode", "exchange_dtype"])


def alias(old_module: str, **names: object) -> None:
    name = f"moe_integrations.{old_module}"
    vars(sys.modules.setdefault(name, ModuleType(name))).update(names)


def upgrade(layer: Any, connect: Any) -> None:
    old, specs = vars(layer).pop("exchange"), vars(layer).pop("cuts")
    for module in (layer, layer.experts):
        if vars(module).pop("part", None):
            module.shard = Shard(range(layer.num_experts))
    vars(layer).pop("ledger", None)
    layer.specs = {}
    if hasattr(old, "placement"):
        options = LayoutOptions(**old.transport._asdict())
        exchange = Exchange(Handshake(old.placement), options, old.grad_scale, old.layer)
        connect(layer, exchange, specs)


alias("exchange.local", Exchange=Fields, Transport=Transport)
alias("exchange.sharded", ShardedExchange=Fields)
alias("experts.cuts", Part=Fields, Cut=ShardSpec)
alias("layer.ledger", Ledger=Fields)
