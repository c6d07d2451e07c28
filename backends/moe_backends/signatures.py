"""The shapes and dtypes that each operator requires, as a table. checks.py enforces it.

A rule names a parameter, or a field of one. A size in a shape is a number that an earlier rule has
checked, a function of those, or a new name, which takes its value from this tensor.
"""

from collections.abc import Callable
from typing import Any, Literal

import torch

from moe_backends.activations import halves_of

Size = str | Callable[[dict[str, Any]], int]


class Array:
    """A tensor, or None. It is on the first one's device, and by default has its dtype.

    The dtype "sums" is the first one's `sum_dtype`.
    """

    def __init__(
        self, name: str, *shape: Size, dtype: torch.dtype | Literal["sums"] | None = None
    ) -> None:
        self.name, self.shape, self.dtype = name, shape, dtype
        self.parameter, _, self.field = name.partition(".")


class Number:
    """An integer from `least` to `most`."""

    def __init__(self, name: str, least: int, most: Size | None = None) -> None:
        self.name, self.least, self.most = name, least, most
        self.parameter, _, self.field = name.partition(".")


Signature = tuple[Array | Number, ...]

_INT = torch.int64
_FIRST_PRODUCT: Size = lambda n: n["H"] * halves_of(n["activation"])  # noqa: E731
_CODED_FIRST_PRODUCT: Size = lambda n: n["w_out"].columns * halves_of(n["activation"])  # noqa: E731
_TOKENS = Number("plan.tokens", 0), Number("plan.top_k", 1)
_ORDER = Array("plan.order", "N", dtype=_INT)
_PLAN = _ORDER, Array("plan.offsets", "len(offsets)", dtype=_INT), Number("len(offsets)", 2)
_LOGITS = Array("logits", "T", "E"), Number("rule.k", 1, "E"), Array("mask", "T", dtype=torch.bool)
_IDS = Array("ids", "T", "k", dtype=_INT), Number("k", 1), Number("groups", 1)
_ROUTING_WEIGHTS = Array("weights", "plan.tokens", "plan.top_k", dtype="sums")
_GROUPED_MM = (
    Array("a", "N", "I"),
    Array("w", "len(w)", "J", "I"),
    Array("bias", "len(w)", "J"),
    Array("offsets", lambda n: n["len(w)"] + 1, dtype=_INT),
    Number("len(w)", 1),
)
_EXPERT_MLP = (
    *_TOKENS,
    Array("x", "plan.tokens", "D"),
    _ROUTING_WEIGHTS,
    Array("parameters.w_out", "experts", "D_out", "H"),
    Array("parameters.w_in", "experts", _FIRST_PRODUCT, "D"),
    Array("parameters.bias_in", "experts", _FIRST_PRODUCT),
    Array("parameters.bias_out", "experts", "D_out"),
    _ORDER,
    Array("plan.offsets", lambda n: n["experts"] + 1, dtype=_INT),
    Number("experts", 1),
)
_QUANTIZED_MM = (
    Array("a", "N", "I"),
    Array("w.codes", "len(w)", "rows", "words", dtype=torch.int32),
    Array("a", "N", lambda n: n["w"].shape[1 if n["transposed"] else 2]),
    Array("bias", "len(w)", lambda n: n["w"].shape[2 if n["transposed"] else 1]),
    *_GROUPED_MM[-2:],
)
_QUANTIZED_MLP = (
    *_TOKENS,
    Number("w_in.columns", 1),
    Array("x", "plan.tokens", "w_in.columns"),
    _ROUTING_WEIGHTS,
    Array("w_out.codes", "experts", "D_out", "words of w_out", dtype=torch.int32),
    Array("w_in.codes", "experts", _CODED_FIRST_PRODUCT, "words of w_in", dtype=torch.int32),
    Array("bias_in", "experts", _CODED_FIRST_PRODUCT),
    Array("bias_out", "experts", "D_out"),
    *_EXPERT_MLP[-3:],
)
_GLU = Array("pre", "N", "W"), Array("scales", "N"), Number("block", 1)
_FEEDBACK = Array("error", "n", dtype=torch.float32), Array("x", "n")

SIGNATURES: dict[str, Signature] = {
    "linear": (Array("x", "T", "D"), Array("w", "E", "D")),
    "linear_weight_grad": (Array("x", "T", "D"), Array("dy", "T", "E")),
    "gate": (*_LOGITS, Array("bias", "E", dtype="sums")),
    "gate_backward": (
        *_LOGITS,
        Array("ids", "T", "rule.k", dtype=_INT),
        Array("grads.weights", "T", "rule.k", dtype="sums"),
        Array("grads.probs", "T", "E", dtype="sums"),
        Array("grads.importance", "E", dtype="sums"),
        Array("grads.z", dtype="sums"),
    ),
    "top_k": (Array("scores", "T", "E"), Number("k", 0, "E")),
    "sort": (*_IDS, Number("rows", 0, lambda n: n["T"] * n["k"])),
    "seats": _IDS,
    "gather": (*_TOKENS, Array("x", "plan.tokens", "D"), *_PLAN),
    "combine": (
        *_TOKENS,
        Array("rows", lambda n: n["plan"].order.numel(), "D"),
        *_PLAN,
        _ROUTING_WEIGHTS,
    ),
    "grouped_mm": _GROUPED_MM,
    "grouped_mm_fp8": _GROUPED_MM,
    "grouped_weight_grad": (
        Array("a", "N", "I"),
        Array("dy", "N", "J"),
        Array("offsets", "len(offsets)", dtype=_INT),
        Number("len(offsets)", 2),
    ),
    "glu": _GLU,
    "glu_backward": (*_GLU, Array("dy", "N", lambda n: n["W"] // 2)),
    "expert_mlp": _EXPERT_MLP,
    "expert_mlp_backward": (
        *_EXPERT_MLP,
        Array("dy", "plan.tokens", "D_out"),
        Array("saved", "N", _FIRST_PRODUCT),
    ),
    "quantized_mm": _QUANTIZED_MM,
    "quantized_mlp": _QUANTIZED_MLP,
    "pack_signs": (),
    "unpack_signs": (Number("n", 0), Array("bits", lambda n: (n["n"] + 7) // 8, dtype=torch.uint8)),
    "compress_signs": _FEEDBACK,
    "feed_back": (*_FEEDBACK, Array("scale")),
    "expand_signs": (
        Array("out", "n", dtype=torch.float32),
        Array("bits", "R", "C", "B", dtype=torch.uint8),
        Array("scales", "R", "C"),
    ),
    "quantize_rows": (Array("x", "N", "D"),),
    "dequantize_rows": (
        Array("codes", "N", "D", dtype=torch.uint8),
        Array("scales", "N", dtype=torch.float32),
    ),
}
