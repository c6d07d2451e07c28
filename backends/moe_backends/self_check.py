"""First contact: an operator runs on the user's data only once it has matched `reference` there."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from moe_backends import reference, samples
from moe_backends.activations import ACTIVATIONS
from moe_backends.interface import OPERATORS, Backend, KernelError

# Of the largest value. Both sides round, so this is twice what the conformance suite allows one.
_TOLERANCE = {
    torch.float64: 1e-12,
    torch.float32: 2e-5,
    torch.float16: 2**-8,
    torch.bfloat16: 2**-5,
}
_FP8_TOLERANCE = 2**-4  # A scale that differs in its last bit can move a value by one code.


class SelfChecked(Backend):
    """`backend` on `device`. Each operator is checked before its first call, once for each dtype
    and activation, so a program compiles only what it uses. One that fails gives way for good.
    """

    def __init__(self, backend: Backend, device: torch.device) -> None:
        self.backend, self.device = backend, device
        self._passed: dict[tuple[Any, ...], Backend] = {}
        self._warned: set[str] = set()
        for name in ("name", "device_type", "describe", "supports", "unavailable_reason"):
            setattr(self, name, getattr(backend, name))
        for operator in OPERATORS:
            setattr(self, operator, functools.partial(self._call, operator))

    def _call(self, operator: str, *arguments: Any, **named: Any) -> Any:
        dtype, activation = self._setting((*arguments, *named.values()))
        key = operator, dtype, activation
        if key not in self._passed:
            if not self.supports(self.device, dtype):
                raise TypeError(f"the input has dtype {dtype}, which {self.device} lacks; cast it")
            self._passed[key] = self._first_that_passes(self.backend, *key)
        while True:
            backend = self._passed[key]
            try:
                return getattr(backend, operator)(*arguments, **named)
            except KernelError as error:  # Another shape is another compilation.
                self._passed[key] = self._instead_of(backend, str(error), *key)

    def _setting(self, arguments: tuple[Any, ...]) -> tuple[torch.dtype, str]:
        """A call's dtype and activation."""
        first = next(a for a in arguments if isinstance(a, Tensor))
        if first.device.type != self.device.type:
            raise ValueError(f"the input is on {first.device}; it must be on {self.device}")
        dtype, activation = first.dtype, "swiglu"
        for argument in arguments:
            if isinstance(argument, torch.dtype):
                dtype = argument
            elif isinstance(argument, str) and argument in ACTIVATIONS:
                activation = argument
        return dtype if dtype in _TOLERANCE else torch.float32, activation

    def _first_that_passes(
        self, backend: Backend, operator: str, dtype: torch.dtype, activation: str
    ) -> Backend:
        lacks_fp8 = operator == "grouped_mm_fp8" and not self.supports(self.device, reference.FP8)
        if type(backend) is Backend or lacks_fp8:  # That one raises, and must not give way.
            return backend
        if reason := failure(backend, self.device, operator, dtype, activation):
            return self._instead_of(backend, reason, operator, dtype, activation)
        return backend

    def _instead_of(
        self, failed: Backend, reason: str, operator: str, dtype: torch.dtype, activation: str
    ) -> Backend:
        first = operator not in self._warned
        self._warned.add(operator)
        backend = self._first_that_passes(failed.next_best(), operator, dtype, activation)
        if first:
            warnings.warn(
                f"Using {operator} of the backend {backend.name!r} on {self.device}, because that "
                f"of {failed.name!r} failed in {dtype}: {reason}. "
                "Please report this, with the output of `moe doctor`.",
                stacklevel=2,
            )
        return backend


def failure(
    backend: Backend, device: torch.device, operator: str, dtype: torch.dtype, activation: str
) -> str | None:
    """How `operator` differs from `reference` on the samples, or None if it does not."""
    in_fp8 = operator in ("grouped_mm_fp8", "quantize_rows")
    tolerance = _FP8_TOLERANCE if in_fp8 else _TOLERANCE[dtype]
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        for call in samples.calls(operator, dtype, activation):
            expected = _outcome(Backend(), operator, call, device)
            try:
                actual = _outcome(backend, operator, call, device)
                for mine, right in zip(actual, expected, strict=True):
                    _compare(mine, right, tolerance)
            except torch.OutOfMemoryError:
                raise  # No fault of the kernel's.
            except Exception as error:
                return " ".join(f"{type(error).__name__}: {error}".split())[:500]
    return None


def _outcome(
    backend: Backend, operator: str, call: samples.Call, device: torch.device
) -> list[Any]:
    """The results, then the arguments, since some operators write to those."""
    call = tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), call)
    run: Callable[..., Any] = getattr(backend, operator)
    result = run(*call)
    if operator == "expert_mlp":
        result = result[0], result[1][: int(call[2].offsets[-1])]  # Spare rows are unspecified.
    elif operator == "quantize_rows":
        result = reference.dequantize_rows(result[0], result[1], torch.float32)
    return [leaf.cpu() for leaf in tree_leaves((result, call)) if isinstance(leaf, Tensor)]


def _compare(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        raise ValueError(f"it gave {actual.dtype} {list(actual.shape)} for {list(expected.shape)}")
    if expected.numel():
        error, bound = (actual.double() - expected.double()).abs().max(), 0.0
        if expected.is_floating_point():
            bound = max(tolerance, _TOLERANCE[expected.dtype]) * float(expected.abs().max())
        if not error <= bound:
            raise ValueError(f"it differs from reference by {error:.3g}, and may by {bound:.3g}")
