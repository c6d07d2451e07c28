"""Which experts a token goes to, and with what weights."""

from moe_integrations.routing.choice import ExpertChoice, GroupLimited, TopK
from moe_integrations.routing.record import Routing
from moe_integrations.routing.routers import CosineRouter, Router

__all__ = ["CosineRouter", "ExpertChoice", "GroupLimited", "Router", "Routing", "TopK"]
