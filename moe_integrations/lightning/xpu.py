"""Intel's GPUs for Lightning. Importing this makes `Trainer(accelerator="xpu")` work.

Lightning takes any accelerator that it does not know for a CPU when it picks the root device, and
for CUDA when it sets up autocast and DDP. It has no hook for the first two, so they are patched,
but only once an XPUAccelerator has been made.
"""

import functools
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.accelerators import Accelerator, AcceleratorRegistry
from lightning.pytorch.overrides.distributed import _register_ddp_comm_hook
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from moe_integrations._patching import Around, Stock, patch


class XPUAccelerator(Accelerator):
    """Intel's GPUs, through `torch.xpu`. Several ranks talk over xccl."""

    def __new__(cls, *_: Any, **__: Any) -> "XPUAccelerator":
        _patch_connector()  # Unlike `__init__`, this also runs for one that is unpickled.
        return super().__new__(cls)

    def setup_device(self, device: torch.device) -> None:
        if device.type != "xpu":
            raise ValueError(f"the strategy's device is {device}; it must be an xpu, such as xpu:0")
        torch.xpu.set_device(device)

    def setup(self, trainer: pl.Trainer) -> None:
        strategy = trainer.strategy
        if getattr(type(strategy), "_setup_model", None) is DDPStrategy._setup_model:
            patch(strategy, _setup_model=functools.partial(_wrap_in_ddp, strategy))

    def teardown(self) -> None:
        torch.xpu.empty_cache()

    def get_device_stats(self, device: Any) -> dict[str, Any]:
        return torch.xpu.memory_stats(device)

    @staticmethod
    def parse_devices(devices: int | str | list[int]) -> list[int]:
        """A count, -1 for all, or indices: as a list, or as text with commas."""
        present, given = list(range(torch.xpu.device_count())), devices
        if isinstance(devices, str):
            numbers = [int(part) for part in devices.split(",") if part.strip()]
            devices = numbers if "," in devices else numbers[0]
        if isinstance(devices, int):
            devices = present if devices == -1 else list(range(devices))
        if not devices or len(set(devices) & set(present)) != len(devices):
            raise ValueError(f"devices is {given!r}; this machine has the XPUs {present}")
        return list(devices)

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device("xpu", index) for index in devices]

    @staticmethod
    def auto_device_count() -> int:
        return torch.xpu.device_count()

    @staticmethod
    def is_available() -> bool:
        return torch.xpu.is_available()

    @staticmethod
    def name() -> str:
        return "xpu"


def _wrap_in_ddp(strategy: Any, model: nn.Module) -> DistributedDataParallel:
    """Lightning's own makes a CUDA stream, and leaves out the hook on any other device."""
    device_ids = strategy.determine_ddp_device_ids()
    ddp = DistributedDataParallel(model, device_ids=device_ids, **strategy._ddp_kwargs)
    if type(strategy)._register_ddp_hooks is DDPStrategy._register_ddp_hooks:
        hook = strategy._ddp_comm_state, strategy._ddp_comm_hook, strategy._ddp_comm_wrapper
        _register_ddp_comm_hook(ddp, *hook)
    return ddp


@functools.cache
def _patch_connector() -> None:
    def on_xpu(connector: Any) -> bool:
        return isinstance(connector.accelerator, XPUAccelerator)

    patch(
        _AcceleratorConnector,
        _choose_strategy=Around(_choose_strategy, when=on_xpu),
        _check_and_init_precision=Around(_choose_precision, when=on_xpu),
    )


def _choose_strategy(connector: Any, stock: Stock) -> Any:
    if type(strategy := stock()) is SingleDeviceStrategy:
        return SingleDeviceStrategy(connector._parallel_devices[0])
    return strategy


def _choose_precision(connector: Any, stock: Stock) -> Any:
    precision = connector._precision_flag
    if precision in ("16-mixed", "bf16-mixed") and connector._precision_plugin_flag is None:
        return MixedPrecision(precision, "xpu")
    return stock()


if "xpu" not in AcceleratorRegistry:  # Another package may have been here first.
    AcceleratorRegistry.register("xpu", XPUAccelerator, "Intel's GPUs")
