"""Tutel's three dispatch kernels, in plain torch, for programs that have a dispatcher of their own.

Each takes one choice's gates, experts and seats [T], tokens [T, D] and a buffer [E · capacity, D],
and writes one of them in place. `extra` is (T, D, capacity).
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

IS_HIP_EXTENSION = torch.version.hip is not None
Kernel = Callable[..., None]


def _seated(ids: Tensor, seats: Tensor, extra: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The tokens that have a seat, and their rows in the buffer."""
    ids, seats, capacity = ids.flatten().long(), seats.flatten(), extra[2]
    (tokens,) = torch.nonzero((ids >= 0) & (seats < capacity), as_tuple=True)
    return tokens, (ids * capacity + seats)[tokens]


def _column(gates: Tensor, tokens: Tensor) -> Tensor:
    """For fp16, and for gates of 1, programs give each gate twice."""
    return (gates if gates.ndim == 2 else gates[:, None])[tokens, :1]


def _forward(
    gates: Tensor, ids: Tensor, seats: Tensor, x: Tensor, buffer: Tensor, extra: Sequence[int]
) -> None:
    tokens, rows = _seated(ids, seats, extra)
    buffer.view(-1, x.shape[1]).index_add_(0, rows, _column(gates, tokens) * x[tokens])


def _backward_data(
    gates: Tensor, ids: Tensor, seats: Tensor, x: Tensor, buffer: Tensor, extra: Sequence[int]
) -> None:
    tokens, rows = _seated(ids, seats, extra)
    x.zero_()[tokens] = _column(gates, tokens) * buffer.view(-1, x.shape[1])[rows]


def _backward_gate(
    gates: Tensor, ids: Tensor, seats: Tensor, x: Tensor, buffer: Tensor, extra: Sequence[int]
) -> None:
    tokens, rows = _seated(ids, seats, extra)
    gates.zero_()[tokens] = (x[tokens] * buffer.view(-1, x.shape[1])[rows]).sum(1)


def create_forward(param_dtype: torch.dtype, is_cuda: bool = True) -> Kernel:
    """Like the next two, it serves any dtype and device."""
    return _forward


def create_backward_data(param_dtype: torch.dtype, is_cuda: bool = True) -> Kernel:
    return _backward_data


def create_backward_gate(param_dtype: torch.dtype, is_cuda: bool = True) -> Kernel:
    return _backward_gate


class JitCompiler:
    @staticmethod
    def generate_cpu_kernel(kernel_type: int) -> Kernel:
        return (_forward, _backward_data, _backward_gate)[kernel_type]

    @staticmethod
    def generate_kernel(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(
            "The Tutel adapter compiles no CUDA source; use fast_encode and fast_decode, or Triton"
        )

    create_raw = generate_kernel


create_cuda_kernel = JitCompiler.generate_kernel
