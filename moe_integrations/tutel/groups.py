"""Tutel's view of the ranks: model groups of consecutive ranks, and data groups across them."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from moe_integrations._checks import check_choice
from moe_integrations.collectives.groups import device_of, rank_in, size_of
from moe_integrations.exchange.placement import Placement
from moe_integrations.parallel.launch import init_distributed, launched_ranks

_DEVICE_TYPES = {"gloo": "cpu", "nccl": "cuda", "xccl": "xpu"}


@dataclass
class Session:
    global_size: int
    global_rank: int
    group_count: int
    data_rank: int
    model_size: int
    model_rank: int
    local_rank: int
    local_device: torch.device
    is_cuda: bool
    is_distributed: bool
    global_group: ProcessGroup | None = None
    model_group: ProcessGroup | None = None
    data_group: ProcessGroup | None = None

    def dist_print(self, *values: Any, **options: Any) -> None:
        if self.global_rank == 0:
            print(*values, **options)


def create_groups_from_world(
    group_count: int, include_init: str | None = None, parent_group: ProcessGroup | None = None
) -> Session:
    """Collective. Cuts the ranks into `group_count` model groups, or groups of minus that size.

    `include_init` names a collective library, and sets up the process group with it.
    """
    device = None
    if include_init:
        check_choice("backend", include_init, _DEVICE_TYPES)
        device = init_distributed(_DEVICE_TYPES[include_init]).device
    size, rank = size_of(parent_group), rank_in(parent_group)
    if group_count == 0 or size % group_count:
        raise ValueError(f"group_count is {group_count}; it must divide the {size} ranks")
    model_size = size // group_count if group_count > 0 else -group_count
    device = (
        device or torch.accelerator.current_accelerator(check_available=True) or device_of(None)
    )
    sizes = (size, rank, size // model_size, rank // model_size, model_size, rank % model_size)
    session = Session(
        *sizes, launched_ranks()[2], device, device.type == "cuda", dist.is_initialized()
    )
    if dist.is_initialized():
        everyone: Any = parent_group or dist.group.WORLD
        placement = Placement(
            tuple(dist.get_process_group_ranks(everyone)), dist.get_rank(), model_size
        )
        session.global_group = everyone
        session.model_group = everyone if model_size == size else placement.group("exchange")
        session.data_group = everyone if model_size == 1 else placement.group("replicas")
    return session


def create_standalone_group() -> ProcessGroup | None:
    """A group of this rank alone."""
    if not dist.is_initialized():
        return None
    return Placement((dist.get_rank(),), dist.get_rank()).group("all")
