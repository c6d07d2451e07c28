"""Expert parallelism for Lightning: `Trainer(strategy=MoEStrategy())`, or `strategy="moe"`."""

from moe_integrations.lightning.callbacks.aux_loss import AuxLoss
from moe_integrations.lightning.callbacks.replica_check import ReplicaCheck
from moe_integrations.lightning.callbacks.routing_monitor import RoutingMonitor
from moe_integrations.lightning.strategy import MoEStrategy
from moe_integrations.lightning.xpu import XPUAccelerator

__all__ = ["AuxLoss", "MoEStrategy", "ReplicaCheck", "RoutingMonitor", "XPUAccelerator"]
