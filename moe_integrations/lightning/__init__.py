"""Expert parallelism for Lightning: `Trainer(strategy=MoEStrategy())`, or `strategy="moe"`."""

from lightning.pytorch.core import saving

from moe_integrations._patching import Around, patch
from moe_integrations.lightning.callbacks import AuxLoss, ReplicaCheck, RoutingMonitor
from moe_integrations.lightning.strategy import MoEStrategy
from moe_integrations.lightning.whole_model import load_file_or_folder
from moe_integrations.lightning.xpu import XPUAccelerator

__all__ = ["AuxLoss", "MoEStrategy", "ReplicaCheck", "RoutingMonitor", "XPUAccelerator"]

patch(saving, pl_load=Around(load_file_or_folder))
