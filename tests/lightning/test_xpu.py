"""`Trainer(accelerator="xpu")`, with two devices that are only mocked."""

import pickle
import sys
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from moe_integrations import EvenBatches
from moe_integrations.lightning import MoEStrategy, XPUAccelerator, xpu
from tests.lightning.modules import Module, trainer_for
from tests.models import DIM
from tests.ranks import run_ranks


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


@pytest.mark.parametrize("kind", [DDPStrategy, MoEStrategy])
def test_a_communication_hook_is_registered_once(devices, kind):
    trainer = trainer_with(strategy=kind(ddp_comm_hook=print, ddp_comm_state="state"))
    trainer.accelerator.setup(trainer)
    trainer.strategy.model = pl.LightningModule()
    with mock.patch.object(xpu, "DistributedDataParallel") as ddp:
        DDPStrategy.configure_ddp(trainer.strategy)
    ddp.return_value.register_comm_hook.assert_called_once_with(state="state", hook=print)


class NoDoubles(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        result = operator(*arguments, **named or {})
        assert torch.float64 not in [getattr(t, "dtype", None) for t in tree_leaves(result)]
        return result


class Counting(Module):
    def loss(self, batch):
        self.log("rows", len(batch))
        return super().loss(batch)

    def on_train_end(self):
        assert self.trainer.strategy.reduce(torch.tensor(self.global_rank)) == 0.5


def without_fp64(rank):
    for name, module in list(sys.modules.items()):
        if name.startswith("moe_") and "widest_dtype" in vars(module):
            module.widest_dtype = lambda _: torch.float32
    module = Counting(experts=4, dtype=torch.float32, backend="reference")
    data = DataLoader([torch.randn(3, DIM)] * (1 + rank), batch_size=None)
    with NoDoubles():
        trainer_for(2, max_epochs=1).fit(module, data, data)
        return [weight for _, weight in EvenBatches(data, module)]


def test_training_makes_no_fp64_tensor_on_a_device_that_lacks_it():
    assert run_ranks(2, without_fp64) == [[1, 0], [1, 2]]
