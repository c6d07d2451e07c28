"""1-bit Adam (Tang et al., 2021)."""

from torch import nn
from torch.distributed import ProcessGroup
from torch.optim.optimizer import ParamsT

from moe_integrations.optim.base import CompressedOptimizer
from moe_integrations.optim.bucket import Spread


class OneBitAdam(CompressedOptimizer):
    """AdamW through `freeze_step`. Then the variance is fixed, and the momentum travels as signs.

    Args:
        model: the model or its DDP wrapper. Sharded experts then mix only with their own replicas,
            and DDP stops averaging at the freeze.
        max_grad_norm: above 0, it clips the gradients.
        group: the ranks that train together; by default those of `model`, or else the world.
        amsgrad, comm_backend_name, cuda_aware: DeepSpeed's. They select nothing.
    """

    _format = "OneBitAdam 1"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        model: nn.Module | None = None,
        *,
        freeze_step: int = 100_000,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        bias_correction: bool = True,
        eps_inside_sqrt: bool = False,
        max_grad_norm: float = 0.0,
        group: ProcessGroup | None = None,
        amsgrad: bool = False,
        comm_backend_name: str = "nccl",
        cuda_aware: bool = False,
    ) -> None:
        super().__init__(locals())

    def _update(self, spread: Spread, step: int) -> None:
        for bucket in spread.buckets:
            if self._is_exact(step):
                bucket.advance_moments()
            else:
                bucket.average_momentum()
                for slot in bucket.slots:
                    slot.state["exp_avg"].copy_(slot.wire)
            for slot in bucket.active_slots():
                slot.descend()
