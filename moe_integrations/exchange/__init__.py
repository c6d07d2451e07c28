"""Takes tokens to their experts, wherever those are, and brings the results back."""

from moe_integrations.collectives.all_to_all import Route
from moe_integrations.exchange.dispatcher import Dispatched, Dispatcher

__all__ = ["Dispatched", "Dispatcher", "Route"]
