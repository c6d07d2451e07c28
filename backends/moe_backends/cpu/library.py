"""Loads the compiled kernels, and declares the C ABI of csrc/api.cpp."""

import ctypes
import enum
import functools
import platform
import warnings
from ctypes import POINTER, c_bool, c_float, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch

from moe_backends.activations import CURVES, Formula, formula_of
from moe_backends.cpu.instruction_sets import INSTRUCTION_SETS
from moe_backends.records import FP8

VARIANTS = tuple(INSTRUCTION_SETS)
# As `Dtype` in api.cpp. Only `combine` and the activations take fp16.
DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}

_FOLDER = Path(__file__).parent


class Fit(enum.IntEnum):
    """How an instruction set suits this machine."""

    GOOD, SLOWER, LACKING, REFUSED = range(4)


class Status(enum.IntEnum):
    """What an operator returns."""

    DONE, OUT_OF_MEMORY, BAD_INDEX = range(3)


class StackArgument(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *((name, c_int64) for name in ("lines", "depth", "transposed")),
    )


class CodingArgument(ctypes.Structure):
    KINDS = (None, torch.int8, FP8)  # As `Coding::Kind`, by a format's `byte`.
    _fields_ = (
        *((name, c_int64) for name in ("kind", "block")),
        *((name, c_void_p) for name in ("scales", "levels")),
    )


class ActivationArgument(ctypes.Structure):
    _fields_ = (
        ("curve", c_int64),
        *((name, c_bool) for name in ("gated", "interleaved", "clamped")),
        *((name, c_float) for name in ("alpha", "input_limit", "output_limit", "linear_limit")),
        ("offset", c_float),
    )


@functools.cache
def activation_argument(name: str) -> ActivationArgument:
    curve, gated, interleaved, *constants = formula = formula_of(name)
    clamped = formula != Formula(curve, gated, interleaved, formula.alpha)
    return ActivationArgument(CURVES.index(curve), gated, interleaved, clamped, *constants)


class MlpArgument(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("tokens", "k", "experts", "rows")),
        ("activation", ActivationArgument),
        *((name, c_void_p) for name in ("offsets", "order", "weights")),
        *((name, c_void_p) for name in ("x", "bias_in", "bias_out")),
        *((name, StackArgument) for name in ("w_in", "w_out")),
    )


class GateArgument(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("tokens", "experts", "k", "normalize")),
        ("scale", ctypes.c_double),
        *((name, c_void_p) for name in ("logits", "mask")),
    )


_INT, _DATA, _STACK, _MLP = c_int64, c_void_p, POINTER(StackArgument), POINTER(MlpArgument)
_CODING = POINTER(CodingArgument)
_SIGNATURES: dict[str, list[Any]] = {
    "moe_fit": [],
    "moe_misses_matrix_instructions": [],
    "moe_peak": [_INT, _INT, _INT, _DATA],
    "moe_top_k": [_INT, _DATA, _INT, _INT, _INT, _DATA],
    "moe_linear": [_INT, _INT, _DATA, _INT, _STACK, _DATA],
    "moe_linear_weight_grad": [_INT, _INT, _DATA, _INT, _DATA, _STACK],
    "moe_gate": [_INT, POINTER(GateArgument), *[_DATA] * 8],
    "moe_gate_backward": [_INT, POINTER(GateArgument), *[_DATA] * 5],
    "moe_sort": [_DATA, _INT, _INT, _DATA, _DATA],
    "moe_combine": [_INT, _INT, _DATA, _DATA, _DATA, _INT, _INT, _INT, _DATA],
    "moe_grouped_mm": [_INT, _INT, _DATA, _INT, _DATA, _STACK, _DATA, _DATA],
    "moe_grouped_weight_grad": [_INT, _INT, _DATA, _INT, _DATA, _DATA, _STACK],
    "moe_activate": [_INT, _INT, POINTER(ActivationArgument), _INT, _INT, _DATA, _DATA],
    "moe_activate_backward": [_INT, _INT, POINTER(ActivationArgument), _INT, _INT, *[_DATA] * 5],
    "moe_expert_mlp": [_INT, _INT, _MLP, _DATA, _DATA, _DATA],
    "moe_expert_mlp_backward": [_INT, _INT, _MLP, *[_DATA] * 9],
    "moe_quantized_mm": [_INT, _INT, _DATA, _INT, _DATA, _STACK, _CODING, _DATA, _DATA],
    "moe_quantized_mlp": [_INT, _INT, _MLP, _CODING, _CODING, _DATA, _DATA],
    "moe_pack_signs": [_INT, _DATA, _INT, _DATA],
    "moe_compress_signs": [_INT, _DATA, _DATA, _INT, _DATA, _DATA],
    "moe_feed_back": [_INT, _DATA, _DATA, _INT, _DATA],
    "moe_expand_signs": [_INT, _DATA, _DATA, _INT, _INT, _INT, _INT, _DATA],
    "moe_quantize_rows": [_INT, _INT, _DATA, _INT, _INT, _DATA, _DATA],
    "moe_dequantize_rows": [_INT, _INT, _DATA, _DATA, _INT, _INT, _DATA],
}


@functools.cache
def load(variant: str) -> ctypes.CDLL:
    """The kernels for one instruction set. Raises OSError with the reason if they cannot run."""
    lacking = OSError(f"this processor lacks {variant}")
    if INSTRUCTION_SETS[variant].machine not in (None, platform.machine()):
        raise lacking
    path = next(_FOLDER.glob(f"_kernels_{variant}.*"), None)
    if path is None:
        raise FileNotFoundError(
            f"the {variant} kernels were not compiled when the package was installed "
            "(install a C++17 compiler with OpenMP, then reinstall with pip's --no-cache-dir)"
        )
    library = ctypes.CDLL(str(path))
    for name, argument_types in _SIGNATURES.items():
        if not hasattr(library, name):
            raise OSError(f"the {variant} kernels are older than their source; install again")
        getattr(library, name).argtypes = argument_types
    if (fit := library.moe_fit()) == Fit.LACKING:
        raise lacking
    if fit == Fit.REFUSED:
        raise PermissionError(
            f"the operating system refused this process the registers of {variant} "
            "(Linux grants them from 5.16 on, unless a sandbox or a small signal stack forbids it)"
        )
    return library


def why_unusable(variant: str) -> str | None:
    try:
        load(variant)
    except OSError as error:
        return str(error)
    return None


def best_variant() -> str:
    """The fastest by what the processor can do. It warns if only the software stands in the way."""
    obstacles: list[OSError] = []
    for variant in reversed(VARIANTS):
        try:
            library = load(variant)
        except OSError as error:
            obstacles.append(error)
            continue
        if library.moe_fit() == Fit.GOOD:
            break
    else:
        return variant
    for obstacle in obstacles:
        missed = (
            isinstance(obstacle, FileNotFoundError) and library.moe_misses_matrix_instructions()
        )
        if missed or isinstance(obstacle, PermissionError):
            warnings.warn(f"Using the slower {variant} kernels, because {obstacle}", stacklevel=2)
            break
    return variant
