"""Optimizers that send one bit for each weight, once their warm-up is over."""

from moe_integrations.optim.adam import OneBitAdam
from moe_integrations.optim.lamb import OneBitLamb
from moe_integrations.optim.zero_one import ZeroOneAdam

__all__ = ["OneBitAdam", "OneBitLamb", "ZeroOneAdam"]
