"""The one place where a kernel starts."""

import functools
import os
from typing import Any

import torch
from torch import Tensor

from moe_backends.interface import KernelError
from moe_backends.triton.architecture import Architecture

# For the kernels that multiply no matrices: a thread moves 8 elements, 16 bytes in bf16.
THREADS, ROWS, COLUMNS = 256, 16, 128
ELEMENTS = ROWS * COLUMNS
ROW_TILE = {"ROWS": ROWS, "COLUMNS": COLUMNS}


def blocks(count: int, size: int) -> int:
    return (count + size - 1) // size


def row_tiles(rows: Tensor) -> int:
    """How many programs cover a matrix with `ROW_TILE`."""
    return blocks(rows.shape[0], ROWS) * blocks(rows.shape[1], COLUMNS)


def launch(arch: Architecture, kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
    """Starts `kernel` on the device of its first tensor. It reads every tensor as it lies."""
    if programs:
        options.setdefault("num_warps", THREADS // arch.warp_size)
        try:
            run(kernel, programs, arguments, options)
        except Exception as error:  # The compiler's stages have no exception type in common.
            raise KernelError(f"{kernel.__name__} did not compile or start: {error}") from error


def run(kernel: Any, programs: int, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    if interpreting():
        from moe_backends.triton.interpreter import faithful

        context = faithful()
    else:
        device = next(a.device for a in arguments if isinstance(a, Tensor))
        context = torch.get_device_module(device).device(device)
    with context:
        kernel[(programs,)](*arguments, **options)


@functools.cache
def interpreting() -> bool:
    """Triton decides this once too, when it is imported."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def why_no_triton() -> str | None:
    try:
        import triton.language
    except ImportError as error:
        return f"Triton does not import ({error})"
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 4):
        return f"Triton is {triton.__version__}, and the kernels need 3.4 or later"
    if interpreting() and isinstance(triton.language.sum, triton.JITFunction):
        return "TRITON_INTERPRET was set after Triton was imported"
    return None


def contiguous(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]
