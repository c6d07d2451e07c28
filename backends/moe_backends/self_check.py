"""First contact: an operator runs on the user's data only once it has matched `reference` there."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_backends import reference, samples
from moe_backends._torch import tree_leaves, tree_map_only
from moe_backends.activations import formula_of
from moe_backends.interface import OPERATORS, Backend, KernelError
from moe_backends.quantized import FORMATS, Quantized
from moe_backends.records import FP8, MLPParameters

# Of the largest value. Both sides round, so this is twice what the conformance suite allows one.
_TOLERANCE = {
    torch.float64: 1e-12,
    torch.float32: 2e-5,
    torch.float16: 2**-8,
    torch.bfloat16: 2**-5,
}
_FP8_TOLERANCE = 2**-4  # A scale that differs in its last bit can move a value by one code.
_PRODUCTS = ("linear", "grouped", "expert_mlp", "quantized")  # How their names begin.

_TENSORS_BESIDES_BIASES = {
    "grouped_mm": 3,
    "grouped_mm_fp8": 3,
    "quantized_mm": 2,
    "quantized_mlp": 2,
}


class Use(NamedTuple):
    """What decides which kernels a call launches, apart from its shapes."""

    operator: str
    dtype: torch.dtype
    activation: str = "swiglu"
    biased: bool = False
    format: str = "int4"

    @classmethod
    def of(cls, operator: str, tensors: list[Tensor], arguments: tuple[Any, ...]) -> "Use":
        dtype, activation, format = tensors[0].dtype, "swiglu", "int4"
        biased = len(tensors) > _TENSORS_BESIDES_BIASES.get(operator, len(tensors))
        for argument in arguments:
            if isinstance(argument, torch.dtype):
                dtype = argument
            elif isinstance(argument, str):
                formula_of(argument)  # A wrong name is the caller's fault, not a kernel's.
                activation = argument
            elif isinstance(argument, MLPParameters):
                biased = argument.bias_in is not None or argument.bias_out is not None
            elif isinstance(argument, Quantized) and argument.format in FORMATS:
                format = argument.format
        dtype = dtype if dtype in _TOLERANCE else torch.float32
        return cls(operator, dtype, activation, biased, format)

    def tolerance(self) -> float:
        if self.operator in ("grouped_mm_fp8", "quantize_rows"):
            return _FP8_TOLERANCE
        if self.dtype == torch.float32 and self.operator.startswith(_PRODUCTS):
            return _TOLERANCE[torch.float16]  # Many let torch round to TF32, which has its digits.
        return _TOLERANCE[self.dtype]


class SelfChecked(Backend):
    """`backend` on `device`. Each `Use` is checked before its first call, so a program compiles
    only what it needs. One that fails gives way for good.
    """

    def __init__(self, backend: Backend, device: torch.device) -> None:
        self.backend, self.device = backend, device
        self._passed: dict[Use, Backend] = {}
        self._warned: set[str] = set()
        questions = "describe", "supports", "fuses", "next_best", "unavailable_reason"
        for name in ("name", "device_type", *questions):
            setattr(self, name, getattr(backend, name))
        for operator in OPERATORS:
            setattr(self, operator, functools.partial(self._call, operator))

    def _call(self, operator: str, *arguments: Any, **named: Any) -> Any:
        use, faults = self._use(operator, (*arguments, *named.values())), []
        backend = self._passed.get(use, self.backend)
        try:
            while True:
                if (fault := self._first_contact(backend, use)) is None:
                    try:
                        return getattr(backend, operator)(*arguments, **named)
                    except KernelError as error:  # Another shape is another compilation.
                        fault = str(error)
                faults.append(f"that of {backend.name!r} failed in {use.dtype}: {fault}")
                backend = backend.next_best()
        finally:
            if faults and operator not in self._warned:
                self._warned.add(operator)
                warnings.warn(
                    f"Using {operator} of the backend {backend.name!r} on {self.device}, because "
                    f"{faults[0]}. Please report this, with the output of `moe doctor`.",
                    stacklevel=2,
                )

    def _use(self, operator: str, arguments: tuple[Any, ...]) -> Use:
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        if tensors[0].device.type != self.device.type:
            raise ValueError(f"the input is on {tensors[0].device}; it must be on {self.device}")
        use = Use.of(operator, tensors, arguments)
        if use not in self._passed and not self.supports(self.device, use.dtype):
            raise TypeError(f"the input has dtype {use.dtype}, which {self.device} lacks; cast it")
        return use

    def _first_contact(self, backend: Backend, use: Use) -> str | None:
        """Why `backend` must not serve `use`, or None."""
        if self._passed.get(use) is backend:
            return None
        if not backend.fuses(use.activation):
            return f"it does not fuse {use.activation!r}"
        # Without fp8 that operator raises, and must not give way.
        lacks_fp8 = use.operator == "grouped_mm_fp8" and not self.supports(self.device, FP8)
        exempt = lacks_fp8 or type(backend) is Backend
        if (fault := None if exempt else failure(backend, self.device, use)) is None:
            self._passed[use] = backend
        return fault


def failure(backend: Backend, device: torch.device, use: Use) -> str | None:
    """How the operator differs from `reference` on the samples, or None if it does not."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        for call in samples.calls(*use):
            expected = _outcome(Backend(), use.operator, call, device)
            try:
                actual = _outcome(backend, use.operator, call, device)
                for mine, right in zip(actual, expected, strict=True):
                    _compare(mine, right, use.tolerance())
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
