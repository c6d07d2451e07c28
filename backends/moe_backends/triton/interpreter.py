"""Makes Triton's interpreter compute as a GPU does.

numpy has neither bf16 nor fp8, so the interpreter multiplies their bits as integers and rounds
toward zero, without a word. Here torch does those two steps.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, interpreter_builder

_NARROW = {
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e4b8": torch.float8_e4m3fnuz,
}


def _widened(value: Any) -> Any:
    if (dtype := _NARROW.get(value.dtype.scalar.name)) is None:
        return value
    bits = torch.from_numpy(value.data.copy())
    return TensorHandle(bits.view(dtype).float().numpy(), tl.float32)


def _cast(value: Any, to: Any) -> Any:
    if to.scalar != tl.bfloat16:
        return InterpreterBuilder.cast_impl(interpreter_builder, _widened(value), to)
    rounded = torch.from_numpy(value.data.astype(np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _dot(a: Any, b: Any, *rest: Any) -> Any:
    return InterpreterBuilder.create_dot(interpreter_builder, _widened(a), _widened(b), *rest)


@contextlib.contextmanager
def faithful() -> Iterator[None]:
    patched = mock.patch.multiple(interpreter_builder, cast_impl=_cast, create_dot=_dot)
    fnuz = mock.patch.object(tl.float8e4b8, "to_ir", return_value=tl.float8e4b8)  # It is left out.
    with patched, fnuz, np.errstate(all="ignore"):  # A GPU overflows silently.
        yield
