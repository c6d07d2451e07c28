"""`Trainer(accelerator="xpu")`, with two devices that are only mocked."""

import pickle
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from moe_integrations.lightning import MoEStrategy, XPUAccelerator, xpu


@pytest.fixture
def devices():
    present = {"is_available": lambda: True, "device_count": lambda: 2}
    with mock.patch.multiple(torch.xpu, set_device=mock.DEFAULT, **present) as mocks:
        yield mocks["set_device"]


def trainer_with(**options):
    return pl.Trainer(**{"accelerator": "xpu", "barebones": True} | options)


def test_without_a_device_it_says_so(monkeypatch):
    monkeypatch.setattr(torch.xpu, "is_available", lambda: False)
    with pytest.raises(MisconfigurationException, match="XPUAccelerator.*not available"):
        trainer_with()


@pytest.mark.parametrize(("given", "index"), [(1, 0), ("1", 0), ([1], 1), ("1,", 1)])
def test_one_device_is_the_root(devices, given, index):
    strategy = trainer_with(devices=given).strategy
    assert (type(strategy), strategy.root_device) == (
        SingleDeviceStrategy,
        torch.device("xpu", index),
    )
    strategy.setup_environment()
    devices.assert_called_once_with(torch.device("xpu", index))


@pytest.mark.parametrize("given", [3, [2], [0, 0], -2, "0,5"])
def test_devices_that_are_not_there(devices, given):
    with pytest.raises(ValueError, match=r"devices is .*the XPUs \[0, 1\]"):
        trainer_with(devices=given)


def test_a_strategy_on_another_device_is_refused(devices):
    with pytest.raises(ValueError, match="device is cpu"):
        trainer_with(devices=1, strategy=SingleDeviceStrategy("cpu")).strategy.setup_environment()


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_autocast_and_the_scaler_are_for_xpu(devices, precision):
    plugin = trainer_with(accelerator=XPUAccelerator(), precision=precision).precision_plugin
    assert (type(plugin), plugin.device) == (MixedPrecision, "xpu")
    assert plugin.scaler is None if "bf" in precision else plugin.scaler._device == "xpu"
    on_cpu = trainer_with(accelerator="cpu", precision="bf16-mixed")
    assert on_cpu.precision_plugin.device == on_cpu.strategy.root_device.type == "cpu"


@pytest.mark.parametrize("strategy", ["auto", "moe"])
def test_several_devices_use_xccl_and_no_cuda_stream(devices, strategy, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    trainer = trainer_with(devices=-1, strategy=strategy)
    chosen = trainer.strategy
    assert type(chosen) is (MoEStrategy if strategy == "moe" else DDPStrategy)
    assert (chosen.root_device, trainer.world_size) == (torch.device("xpu", 1), 2)
    assert chosen._get_process_group_backend() == "xccl"
    trainer.accelerator.setup(trainer)
    pickle.dumps(chosen)  # The spawn launcher does.
    with mock.patch.object(xpu, "DistributedDataParallel") as ddp:
        assert chosen._setup_model("the model") is ddp.return_value
    ddp.assert_called_once_with("the model", device_ids=[1])


def test_a_communication_hook_is_not_dropped(devices):
    trainer = trainer_with(strategy=DDPStrategy(ddp_comm_hook=print, ddp_comm_state="state"))
    trainer.accelerator.setup(trainer)
    with mock.patch.object(xpu, "DistributedDataParallel"):
        ddp = trainer.strategy._setup_model(torch.nn.Identity())
    ddp.register_comm_hook.assert_called_once_with("state", print)
