"""Loads the compiled kernels, and declares the C ABI of csrc/api.cpp."""

import ctypes
import functools
from ctypes import POINTER, c_int64, c_void_p
from pathlib import Path
from typing import Any

# From the narrowest instruction set to the widest; each includes those before it.
VARIANTS = ("portable", "avx2", "avx512", "avx512_bf16")

_FOLDER = Path(__file__).parent


class StackArgument(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *((name, c_int64) for name in ("lines", "depth", "transposed")),
    )


class MlpArgument(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("tokens", "k", "experts", "activation")),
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
_SIGNATURES: dict[str, list[Any]] = {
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
    "moe_expert_mlp": [_INT, _INT, _MLP, _DATA, _DATA],
    "moe_expert_mlp_backward": [_INT, _INT, _MLP, *[_DATA] * 8],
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
    if variant != "portable" and VARIANTS.index(variant) >= load("portable").moe_usable_variants():
        raise OSError(f"this processor lacks {variant}")
    path = next(_FOLDER.glob(f"_kernels_{variant}.*"), None)
    if path is None:
        raise OSError(
            f"the {variant} kernels were not compiled when the package was installed "
            "(install a C++17 compiler with OpenMP, then reinstall with pip's --no-cache-dir)"
        )
    library = ctypes.CDLL(str(path))
    for name, argument_types in _SIGNATURES.items():
        if not hasattr(library, name):
            raise OSError(f"the {variant} kernels are older than their source; install again")
        getattr(library, name).argtypes = argument_types
    return library


def why_unusable(variant: str) -> str | None:
    try:
        load(variant)
    except OSError as error:
        return str(error)
    return None
