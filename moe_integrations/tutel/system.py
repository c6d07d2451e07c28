"""The names of `tutel.system`, and the session: Tutel's view of the ranks.

Its model groups are runs of consecutive ranks, and its data groups go across them.
"""

import atexit
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from moe_integrations._checks import check_choice
from moe_integrations._toolkit.ranks import (
    Placement,
    bind_to_numa_node,
    device_of,
    init_distributed,
    launched_ranks,
    local_size,
    rank_in,
    size_of,
)

__all__ = [
    "apply_rank_size_from_pattern",
    "cache",
    "get_local_session",
    "init_affinity_at_program_beginning",
    "init_data_model_parallel",
    "load",
    "record_time",
    "save",
]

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

    @property
    def local_size(self) -> int:
        """The ranks on this host."""
        return local_size() or 1

    def dist_print(self, *values: Any, **options: Any) -> None:
        if self.global_rank == 0:
            print(*values, **options)


def create_groups_from_world(
    group_count: int, include_init: str | None = None, parent_group: ProcessGroup | None = None
) -> Session:
    """Collective. Cuts the ranks into `group_count` model groups, or groups of minus that size.

    `include_init` names a collective library, and sets up the process group with it. As in Tutel,
    a process that no launcher has started gets none, which tells programs to leave DDP out.
    """
    device = None
    if include_init:
        check_choice("backend", include_init, _DEVICE_TYPES)
        kind = _DEVICE_TYPES[include_init]
        if dist.is_initialized() or "RANK" in os.environ or launched_ranks()[1] > 1:
            device = init_distributed(kind).device
            atexit.unregister(_let_gloo_finish)
            atexit.register(_let_gloo_finish)
        else:
            device = torch.device(kind if kind == "cpu" else f"{kind}:0")
    size, rank = size_of(parent_group), rank_in(parent_group)
    if group_count == 0 or size % group_count:
        raise ValueError(f"group_count is {group_count}; it must divide the {size} ranks")
    model_size = size // group_count if group_count > 0 else -group_count
    present = torch.accelerator.current_accelerator(check_available=True)
    device, local_rank = device or present or device_of(None), launched_ranks()[2]
    sizes = (size, rank, size // model_size, rank // model_size, model_size, rank % model_size)
    session = Session(*sizes, local_rank, device, device.type == "cuda", dist.is_initialized())
    if dist.is_initialized():
        everyone: Any = parent_group or dist.group.WORLD
        ranks = tuple(dist.get_process_group_ranks(everyone))
        placement = Placement(ranks, dist.get_rank(), model_size)
        session.global_group = everyone
        session.model_group = everyone if model_size == size else placement.group("exchange")
        session.data_group = everyone if model_size == 1 else placement.group("replicas")
    return session


def _let_gloo_finish() -> None:
    """Tutel's programs end right after a collective, and with their process group in place.

    A thread of gloo may still have to free that collective's tensors, and aborts the process if it
    asks for the GIL once Python is shutting down. Destroying the group would not end its threads,
    since the program holds it through the session.
    """
    time.sleep(0.1)


def create_standalone_group() -> ProcessGroup | None:
    """A group of this rank alone."""
    if not dist.is_initialized():
        return None
    return Placement((dist.get_rank(),), dist.get_rank()).group("all")


class _Cache:
    def __init__(self) -> None:
        self._values: dict[Any, Any] = {}

    def reset(self) -> None:
        self._values.clear()

    def set(self, key: Any, val: Any) -> None:
        self._values[key] = val

    def get(self, key: Any = None) -> Any:
        """The value of `key`, or else a list of all values."""
        return self._values.get(key, list(self._values.values()))


_cache = _Cache()
_sessions: list[Session] = []


def cache() -> _Cache:
    return _cache


def init_data_model_parallel(group_count: int = 1, backend: str = "nccl") -> Session:
    """Collective. Sets up the process group, the device, and Tutel's groups."""
    _sessions[:] = [create_groups_from_world(group_count, include_init=backend)]
    return _sessions[0]


def get_local_session() -> Session:
    if not _sessions:
        raise ValueError("There is no session; call init_data_model_parallel first")
    return _sessions[0]


def init_affinity_at_program_beginning() -> None:
    """Binds this rank to a NUMA node, on Linux."""
    _, size, local_rank = launched_ranks()
    if size > 1 and hasattr(os, "sched_setaffinity"):
        bind_to_numa_node(local_rank, local_size() or size)


def record_time(is_cuda: bool | None = None) -> float:
    """The time, once the GPU has caught up."""
    if get_local_session().is_cuda if is_cuda is None else is_cuda:
        torch.cuda.synchronize()
    return time.time()


def save(t: Tensor, path: str) -> None:
    np.save(path, t.numpy(force=True))


def load(path: str, device: torch.device | str | None = None) -> Tensor:
    return torch.as_tensor(np.load(path), device=device)


def apply_rank_size_from_pattern(
    filename: str, rank: int, size: int, create_dir: bool = True
) -> str:
    """Fills in `{rank}` and `{size}`."""
    filename = filename.replace("{rank}", str(rank)).replace("{size}", str(size))
    if create_dir:
        Path(filename).parent.mkdir(parents=True, exist_ok=True)
    return filename
