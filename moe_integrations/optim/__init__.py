"""Muon, optimizers that send one bit for each weight, and one that spreads its state."""

from moe_integrations.optim.adam import OneBitAdam
from moe_integrations.optim.lamb import OneBitLamb
from moe_integrations.optim.muon import Muon
from moe_integrations.optim.zero_one import ZeroOneAdam
from moe_integrations.optim.zero_redundancy import ZeroRedundancyOptimizer

__all__ = ["Muon", "OneBitAdam", "OneBitLamb", "ZeroOneAdam", "ZeroRedundancyOptimizer"]
