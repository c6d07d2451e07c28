"""The strategy. It only calls the library at the right moments."""

from collections.abc import Mapping
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from moe_integrations.layer.aux_loss import add_aux_loss, balance_on_step
from moe_integrations.parallel.clip import clip_grad_norm_
from moe_integrations.parallel.layout import Layout
from moe_integrations.parallel.shard import shard_experts
from moe_integrations.parallel.start import materialize
from moe_integrations.parallel.state import (
    full_optimizer_state,
    full_state_dict,
    own_optimizer_state,
    parameters_of,
)


class MoEStrategy(DDPStrategy):
    """DDP for the dense weights and expert parallelism for every `MoE` layer.

    It adds the auxiliary loss, clips by the norm of one process, and writes an ordinary checkpoint
    that holds every expert. The first two arguments are those of `shard_experts`, and the others
    those of `DDPStrategy`.
    """

    strategy_name = "moe"

    def __init__(
        self, expert_parallel: int | str = "auto", expert_slices: int = 1, **ddp_options: Any
    ) -> None:
        super().__init__(**ddp_options)
        self.expert_parallel, self.expert_slices = expert_parallel, expert_slices
        self.layout: Layout | None = None

    @property
    def _module(self) -> pl.LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def setup(self, trainer: pl.Trainer) -> None:
        self.layout = shard_experts(self._module, self.expert_parallel, self.expert_slices)
        materialize(self._module, self.root_device, None)
        self.precision_plugin.clip_grad_by_norm = self._clip_by_norm  # type: ignore[method-assign]
        super().setup(trainer)

    def configure_ddp(self) -> None:
        super().configure_ddp()
        assert self.layout is not None
        assert isinstance(self.model, DistributedDataParallel)
        self.layout.sync_replicas(self.model)

    def setup_optimizers(self, trainer: pl.Trainer) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            balance_on_step(self._module, optimizer)

    def training_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        output = super().training_step(*args, **kwargs)
        if output is None or not self._module.automatic_optimization:
            return output
        if isinstance(output, Mapping):
            return {**output, "loss": add_aux_loss(self._module, output["loss"])}
        return add_aux_loss(self._module, output)

    def backward(
        self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any
    ) -> Tensor:
        if not self._module.automatic_optimization:
            closure_loss = add_aux_loss(self._module, closure_loss)
        return super().backward(closure_loss, optimizer, *args, **kwargs)

    def _clip_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        clip_grad_norm_(self._module, clip_val, parameters=parameters_of(optimizer))

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return full_state_dict(self._module)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return full_optimizer_state(self._module, optimizer)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        pairs = zip(self.optimizers, checkpoint["optimizer_states"], strict=True)
        own = [own_optimizer_state(self._module, optimizer, full) for optimizer, full in pairs]
        super().load_optimizer_state_dict({"optimizer_states": own})


StrategyRegistry.register("moe", MoEStrategy, "DDP with expert parallelism", override=True)
