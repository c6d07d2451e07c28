"""Expert parallelism for Lightning: `Trainer(strategy=MoEStrategy())`, or `strategy="moe"`."""

from moe_integrations.lightning.callbacks import AuxLoss, ReplicaCheck, RoutingMonitor
from moe_integrations.lightning.strategy import MoEStrategy
from moe_integrations.lightning.xpu import XPUAccelerator

__all__ = ["AuxLoss", "MoEStrategy", "ReplicaCheck", "RoutingMonitor", "XPUAccelerator"]
