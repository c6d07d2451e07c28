"""What this processor can do at most, on torch's current threads."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from moe_backends.cpu import CpuBackend
from moe_recipes.bench.measure import fastest_seconds
from moe_recipes.bench.shapes import Shape


class Limits(NamedTuple):
    operations: float  # Multiplications and additions a second.
    bytes: float  # Read from memory in a second.

    def seconds(self, shape: Shape, busy_experts: int, dtype: torch.dtype) -> float:
        """The least time: that of the products, or of moving the weights and their gradients."""
        moved = 2 * busy_experts + shape.num_experts if shape.training else busy_experts
        traffic = moved * shape.expert_size * dtype.itemsize
        return max(shape.operations / self.operations, traffic / self.bytes)


@functools.cache
def limits(backend: CpuBackend, dtype: torch.dtype, threads: int) -> Limits:
    """The memory's rate is the better of torch's sum and our own product with one row."""
    torch.set_num_threads(threads)
    memory = torch.ones(2**16, 1024)  # 256 MiB: more than a core's share of any cache.
    done = torch.zeros(threads, dtype=torch.int64)
    steps: dict[str, Callable[[], object]] = {
        "arithmetic": lambda: backend._call("moe_peak", threads, dtype.itemsize == 2, 10**6, done),
        "sum": memory.sum,
        "product": lambda: backend.linear(memory[:1], memory),
    }
    seconds = fastest_seconds(steps, 8)
    operations = int(done.sum()) / seconds.pop("arithmetic")
    return Limits(operations, memory.nbytes / min(seconds.values()))
