"""The named records that operators take and return."""

from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
Record = TypeVar("Record", bound=tuple[Any, ...])


class Plan(NamedTuple):
    """The assignments of `ids [tokens, top_k]`, as rows sorted by group.

    Row r is assignment `order[r]` of the flattened ids. Group g has the rows from `offsets[g]` to
    `offsets[g + 1]`, in ascending order. Rows from `offsets[-1]` on are spare: their id is -1.
    """

    order: Tensor  # int64 [rows]
    offsets: Tensor  # int64 [groups + 1]
    tokens: int
    top_k: int

    def token_of_row(self) -> Tensor:
        """int64 [rows]"""
        return self.order // self.top_k

    def is_live(self) -> Tensor:
        """bool [rows], False for the spare rows."""
        return torch.arange(self.order.shape[0], device=self.order.device) < self.offsets[-1]

    def row_of_assignment(self) -> Tensor:
        """int64 [tokens, top_k], -1 for an assignment with no row."""
        rows = torch.arange(self.order.shape[0], device=self.order.device)
        row_of = self.order.new_full((self.tokens * self.top_k,), -1)
        row_of = row_of.scatter(0, self.order, rows.where(self.is_live(), -1))
        return row_of.view(self.tokens, self.top_k)


class MLPParameters(NamedTuple):
    """The weights of E experts. A gated `w_in` holds the activated half first, or interleaved."""

    w_in: Tensor  # [E, H or 2H, D]
    w_out: Tensor  # [E, D_out, H]
    bias_in: Tensor | None = None  # [E, H or 2H]
    bias_out: Tensor | None = None  # [E, D_out]


def parameters_as(parameters: Record, dtype: torch.dtype) -> Record:
    """With each field that is a tensor in `dtype`."""
    fields = [as_dtype(t, dtype) if isinstance(t, Tensor) else t for t in parameters]
    return type(parameters)(*fields)


class GateRule(NamedTuple):
    """How logits become a choice of experts and its weights."""

    k: int
    sigmoid: bool = False  # Otherwise the scores are a softmax.
    normalize: bool = False  # Divide a token's k weights by their sum, or by 1e-20 if that is more.
    scale: float = 1.0  # Multiplies the weights last.


class Gates(NamedTuple):
    """Each token's choice, then sums over the real tokens. The floats are in at least fp32."""

    weights: Tensor  # [T, k]
    ids: Tensor  # int64 [T, k], as `top_k` ranks the scores
    probs: Tensor  # [T, E]: the scores over their sum
    counts: Tensor  # int64 [E]: the assignments
    importance: Tensor  # [E]: the probabilities
    entropy: Tensor  # []: the entropy of the probabilities
    z: Tensor  # []: logsumexp(logits)²


def empty_gates(logits: Tensor, k: int) -> Gates:
    """Room for the gates of logits [T, E]."""
    tokens, experts = logits.shape
    weights = logits.new_empty(tokens, k, dtype=sum_dtype(logits.dtype))
    ids, real = logits.new_empty(tokens, k, dtype=torch.int64), weights.new_empty
    sums = ids.new_empty(experts), real(experts), real(()), real(())
    return Gates(weights, ids, real(tokens, experts), *sums)


class GateGradients(NamedTuple):
    """The gradients of the differentiable fields of `Gates`. None is zero."""

    weights: Tensor | None = None
    probs: Tensor | None = None
    importance: Tensor | None = None
    z: Tensor | None = None


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of sums and routing weights: at least fp32."""
    return dtype if dtype == torch.float64 else torch.float32


def as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, which takes microseconds even when it has nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def widened(tensor: Tensor) -> Tensor:
    return as_dtype(tensor, sum_dtype(tensor.dtype))


def widest_dtype(device: torch.device) -> torch.dtype:
    """fp64, or fp32 on a device that lacks it, such as Intel's Arc A-series."""
    lacking = device.type == "mps" or (
        device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64
    )
    return torch.float32 if lacking else torch.float64


def dense(w: Tensor) -> Tensor:
    """A stack of matrices as kernels read it in place: contiguous, or its transpose is."""
    return w if w.is_contiguous() or w.mT.is_contiguous() else w.contiguous()
