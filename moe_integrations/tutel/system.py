"""The names of `tutel.system`."""

import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moe_integrations.parallel.launch import bind_to_numa_node, launched_ranks, local_size
from moe_integrations.tutel.groups import Session, create_groups_from_world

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
