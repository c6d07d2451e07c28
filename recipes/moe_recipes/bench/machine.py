"""What this processor can do at most, by any code that is at hand, whichever backend is timed."""

import ctypes
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from moe_backends.cpu import CpuBackend, library
from moe_recipes.bench.measure import fastest_seconds
from moe_recipes.bench.shapes import Shape

_MOST_BYTES = 2**29  # More than a core's share of any cache, so a larger buffer is no slower.
_LONG_ENOUGH = 0.01  # Seconds, beside which the cost of a call is nothing.

# A size -> a step of that size, which returns its count of multiplications and additions.
Work = Callable[[int], Callable[[], int]]


class Limits(NamedTuple):
    operations: float  # Multiplications and additions a second.
    bytes: float  # Moved in a second.
    seconds: float  # The least time: that of the products, or of moving weights and gradients.


def limits(shape: Shape, busy_experts: int, dtype: torch.dtype, threads: int) -> Limits | None:
    """None without the C++ kernels, since torch alone does not show the peak."""
    if not _variants():
        return None
    torch.set_num_threads(threads)
    expert_bytes = shape.expert_size * dtype.itemsize
    weights = busy_experts * expert_bytes
    gradients = shape.num_experts * expert_bytes if shape.training else 0
    traffic = (2 if shape.training else 1) * weights + gradients
    # A product in bf16 can also be done in fp32.
    operations = max(_peak(kind, threads) for kind in {dtype, torch.float32})
    rate = _bytes_a_second(min(weights + gradients, _MOST_BYTES), threads)
    return Limits(operations, rate, max(shape.operations / operations, traffic / rate))


def _variants() -> list[CpuBackend]:
    return [CpuBackend(name) for name in library.VARIANTS if not library.why_unusable(name)]


@functools.cache
def _peak(dtype: torch.dtype, threads: int) -> float:
    """The best of each variant's instructions, and of torch, which may have some that we lack."""
    ours = [functools.partial(_in_registers, backend, dtype, threads) for backend in _variants()]
    return max(map(_operations_a_second, [*ours, functools.partial(_torch_product, dtype)]))


def _in_registers(
    backend: CpuBackend, dtype: torch.dtype, threads: int, size: int
) -> Callable[[], int]:
    def step() -> int:
        done = torch.zeros(threads, dtype=torch.int64)
        backend.call("moe_peak", threads, dtype.itemsize == 2, size**2, done)
        return int(done.sum())

    return step


def _torch_product(dtype: torch.dtype, size: int) -> Callable[[], int]:
    a, b = torch.ones(2, size, size, dtype=dtype)
    return lambda: 2 * size * (a @ b.T).numel()


def _operations_a_second(work: Work) -> float:
    """The size grows until a step is long enough, as rates differ a thousandfold."""
    best = 0.0
    for size in (2**power for power in range(6, 14)):
        step = work(size)
        seconds = fastest_seconds({"": step}, 5)[""]
        best = max(best, step() / seconds)
        if seconds > _LONG_ENOUGH:
            break
    return best


@functools.cache
def _bytes_a_second(size: int, threads: int) -> float:
    """On a buffer as large as the case's own, which is in the caches if that could be.

    One core reads several streams faster than one, and libc copies with non-temporal stores.
    """
    memory = torch.ones(-(-size // 2**16), 2**14)
    pages, streams, half = memory.view(-1, 2**10), memory.view(64, -1), memory.nbytes // 2
    backend, start = _variants()[-1], memory.data_ptr()
    steps: dict[str, Callable[[], object]] = {
        "one stream": memory.sum,
        "our product": lambda: backend.linear(pages[:1], pages),
        "long rows": lambda: memory @ memory[0],
        "far rows": lambda: memory[0, :64] @ streams,
        "copy": lambda: ctypes.memmove(start, start + half, half),
    }
    return memory.nbytes / min(fastest_seconds(steps, 5).values())
