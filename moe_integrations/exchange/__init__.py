"""Takes tokens to their experts, wherever those are, and brings the results back."""

from moe_integrations.exchange.dispatcher import Dispatched, Dispatcher, Route

__all__ = ["Dispatched", "Dispatcher", "Route"]
