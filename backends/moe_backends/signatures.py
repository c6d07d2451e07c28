"""The shapes and dtypes that each operator requires, as a table. checks.py enforces it.

The strings are Python expressions in the operator's parameters. A name in a shape that is no
parameter takes its size from the first tensor that has it, and every later use must agree.
"""

from types import CodeType
from typing import Literal

import torch


class Array:
    """A tensor, or None. It is on the first one's device, and by default has its dtype.

    The dtype "sums" is the first one's `sum_dtype`.
    """

    def __init__(
        self, name: str, shape: str, dtype: torch.dtype | Literal["sums"] | None = None
    ) -> None:
        self.name, self.value, self.dtype = name, _compiled(name), dtype
        sizes = shape.split(", ") if shape else []
        self.shape = [size if size.isidentifier() else _compiled(size) for size in sizes]


class Number:
    """An integer from `least` to `most`."""

    def __init__(self, name: str, least: int, most: str | None = None) -> None:
        self.name, self.value = name, _compiled(name)
        self.least, self.most = least, _compiled(most) if most else None


Signature = tuple[Array | Number, ...]


def _compiled(expression: str) -> CodeType:
    return compile(expression, "<signature>", "eval")


def _plan(offsets: str = "O") -> Signature:
    return (
        Number("plan.tokens", 0),
        Number("plan.top_k", 1),
        Array("plan.order", "N", torch.int64),
        Array("plan.offsets", offsets, torch.int64),
        Number("plan.offsets.numel()", 2),
    )


def _offsets(size: str = "O") -> Signature:
    return Array("offsets", size, torch.int64), Number("offsets.numel()", 2)


_LOGITS = Array("logits", "T, E"), Number("rule.k", 1, "E"), Array("mask", "T", torch.bool)
_IDS = Array("ids", "T, K", torch.int64), Number("ids.shape[1]", 1), Number("groups", 1)
_ROUTING_WEIGHTS = Array("weights", "plan.tokens, plan.top_k", "sums")
_GROUPED_MM = Array("a", "N, I"), Array("w", "G, J, I"), Array("bias", "G, J"), *_offsets("G + 1")
_EXPERT_MLP = (
    Array("x", "plan.tokens, D"),
    _ROUTING_WEIGHTS,
    Array("parameters.w_out", "E, D_out, H"),
    Array("parameters.w_in", "E, H * halves_of(activation), D"),
    Array("parameters.bias_in", "E, H * halves_of(activation)"),
    Array("parameters.bias_out", "E, D_out"),
    *_plan("E + 1"),
)
_GLU = Array("pre", "N, W"), Array("scales", "N"), Number("block", 1)
_FEEDBACK = Array("error", "n", torch.float32), Array("x", "n")

SIGNATURES: dict[str, Signature] = {
    "linear": (Array("x", "T, D"), Array("w", "E, D")),
    "linear_weight_grad": (Array("x", "T, D"), Array("dy", "T, E")),
    "gate": (*_LOGITS, Array("bias", "E", "sums")),
    "gate_backward": (
        *_LOGITS,
        Array("ids", "T, rule.k", torch.int64),
        Array("grads.weights", "T, rule.k", "sums"),
        Array("grads.probs", "T, E", "sums"),
        Array("grads.importance", "E", "sums"),
        Array("grads.z", "", "sums"),
    ),
    "top_k": (Array("scores", "T, E"), Number("k", 0, "E")),
    "sort": (*_IDS, Number("rows", 0, "T * K")),
    "seats": _IDS,
    "gather": (Array("x", "plan.tokens, D"), *_plan()),
    "combine": (Array("rows", "plan.order.numel(), D"), *_plan(), _ROUTING_WEIGHTS),
    "grouped_mm": _GROUPED_MM,
    "grouped_mm_fp8": _GROUPED_MM,
    "grouped_weight_grad": (Array("a", "N, I"), Array("dy", "N, J"), *_offsets()),
    "glu": _GLU,
    "glu_backward": (*_GLU, Array("dy", "N, W // 2")),
    "expert_mlp": _EXPERT_MLP,
    "expert_mlp_backward": (
        *_EXPERT_MLP,
        Array("dy", "plan.tokens, D_out"),
        Array("saved", "N, H * halves_of(activation)"),
    ),
    "pack_signs": (),
    "unpack_signs": (Number("n", 0), Array("bits", "(n + 7) // 8", torch.uint8)),
    "compress_signs": _FEEDBACK,
    "feed_back": (*_FEEDBACK, Array("scale", "")),
    "expand_signs": (
        Array("out", "n", torch.float32),
        Array("bits", "R, C, B", torch.uint8),
        Array("scales", "R, C"),
    ),
    "quantize_rows": (Array("x", "N, D"),),
    "dequantize_rows": (Array("codes", "N, D", torch.uint8), Array("scales", "N", torch.float32)),
}
