"""Training starts from rank 0's weights."""

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moe_integrations.collectives.dtensors import is_dtensor
from moe_integrations.collectives.groups import from_every_rank
from moe_integrations.collectives.rooted import broadcast_from_rank0
from moe_integrations.experts.builtin import RoutedExperts, SharedExpert, draw_seed
from moe_integrations.layer.base import layers_in
from moe_integrations.layer.moe import MoE
from moe_integrations.routing.routers import Router


def copy_from_rank0(tensor: Tensor, group: ProcessGroup | None) -> None:
    """Collective. In place, for a tensor that has values and is whole on every rank."""
    if not tensor.is_meta and not is_dtensor(tensor):
        broadcast_from_rank0(tensor, group, out=tensor)


def materialize(model: nn.Module, device: torch.device, group: ProcessGroup | None) -> None:
    """Collective. Allocates and draws the parts of `MoE` layers that are on the meta device.

    Sharded experts get their own part only, from rank 0's seed. Parameter objects are kept.
    """
    for layer_name, layer in layers_in(model, MoE).items():
        for name, module in layer.named_modules():
            tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
            if not any(tensor.is_meta for tensor in tensors):
                continue
            if not isinstance(module, Router | RoutedExperts | SharedExpert):
                raise ValueError(
                    f"{layer_name}.{name} is your own module and on the meta device; "
                    "call shard_experts, then allocate and initialise it yourself"
                )
            for tensor in tensors:
                empty = torch.empty_like(tensor, device=device)
                if isinstance(tensor, nn.Parameter):
                    empty = nn.Parameter(empty, tensor.requires_grad)
                torch.utils.swap_tensors(tensor, empty)
            if isinstance(module, RoutedExperts):
                module.reset_parameters(from_every_rank(draw_seed(), group)[0])
            else:
                module.reset_parameters()
                for tensor in tensors:
                    copy_from_rank0(tensor, group)
