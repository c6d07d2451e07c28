"""Every operator, with its shapes.

T tokens, k choices a token, G groups, E experts, N sorted rows, D and H the model's and the
hidden width. Operators are not differentiable; `moe_integrations.ops` makes them so.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from moe_backends import checks, gating, reference
from moe_backends.activations import BASIC, formula_of, in_torch
from moe_backends.quantized import Quantized
from moe_backends.records import (
    GateGradients,
    GateRule,
    Gates,
    MLPParameters,
    Plan,
    widened,
    widest_dtype,
)
from moe_backends.signatures import SIGNATURES

OPERATORS = tuple(SIGNATURES)


class KernelError(RuntimeError):
    """A kernel did not compile or start, and has written nothing."""


class Backend:
    """The `reference` backend, and the base of all others.

    A subclass names itself and its device type, and overrides the operators that it speeds up.
    Their arguments have been checked when they run: shapes, dtypes and devices, and on the CPU
    the values of ids, offsets and plans. A call through `super()` is not checked again.
    """

    name = "reference"
    device_type: str | None = None  # None is any device.
    checks_itself = False  # If so, `select` holds each operator to `reference` before its use.
    _fronts: ClassVar[dict[str, Callable[..., Any]]]  # For each operator, the method that checks.

    def __init_subclass__(cls) -> None:
        # A subclass's own packer must not be bypassed by the fused operators that it inherits.
        for own, fused in (("pack_signs", "compress_signs"), ("unpack_signs", "expand_signs")):
            if own in vars(cls) and fused not in vars(cls):
                setattr(cls, fused, getattr(Backend, fused))
        _put_checks_in_front(cls)

    def is_meant_for(self, device: torch.device) -> bool:
        """Whether `"auto"` considers this backend for `device`."""
        return self.device_type in (None, device.type)

    def unavailable_reason(self, device: torch.device) -> str | None:
        """Why this backend cannot run on `device`, or None if it can."""
        if self.device_type in (None, device.type):
            return None
        return f"it runs on {self.device_type} devices, not on {device.type}"

    def supports(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Whether `device` has `dtype`. `float8_e4m3fn` asks about `grouped_mm_fp8`."""
        return dtype != torch.float64 or widest_dtype(device) == dtype

    def fuses(self, activation: str) -> bool:
        """Whether `expert_mlp` and its backward take `activation`. If not, `next_best` runs it.

        Ours take every formula. By default, another package's take the six basic names.
        """
        methods = self.expert_mlp, self.expert_mlp_backward
        ours = all(getattr(m, "__module__", "").startswith("moe_backends.") for m in methods)
        return ours or activation in BASIC

    def describe(self) -> str:
        """A few words on what runs."""
        return "plain torch"

    def next_best(self) -> "Backend":
        """What takes over an operator that fails its self-check, or an activation not fused."""
        return Backend()

    def linear(self, x: Tensor, w: Tensor) -> Tensor:
        """x [T, D], w [E, D] of one dtype -> x wᵀ [T, E] in at least fp32, for the router."""
        return self.grouped_mm(widened(x), widened(w)[None], _one_group(x))

    def linear_weight_grad(self, x: Tensor, dy: Tensor) -> Tensor:
        """x [T, D], dy [T, E] of one dtype -> dyᵀ x [E, D] in at least fp32."""
        return self.grouped_weight_grad(widened(x), widened(dy), _one_group(x))[0]

    def gate(
        self, logits: Tensor, mask: Tensor | None, bias: Tensor | None, rule: GateRule
    ) -> Gates:
        """logits [T, E] -> scores, each token's k best, their weights, and the statistics.

        `bias [E]` is added to the scores for the choice only. The bool `mask [T]` says which tokens
        count in the sums, and changes nothing else.
        """
        return gating.gate(logits, mask, bias, rule, self.top_k)

    def gate_backward(
        self, grads: GateGradients, logits: Tensor, mask: Tensor | None, ids: Tensor, rule: GateRule
    ) -> Tensor:
        """The gradient of `logits`, contiguous. It recomputes the scores."""
        return gating.gate_backward(grads, logits, mask, ids, rule)

    def top_k(self, scores: Tensor, k: int) -> Tensor:
        """scores [T, E] -> int64 [T, k]: best first, ties to the lower index, NaN above all."""
        return reference.top_k(scores, k)

    def sort(self, ids: Tensor, groups: int, rows: int) -> Plan:
        """Sorts int64 ids [T, k] in [-1, groups) into `rows` rows, a bound on the live ids."""
        return checks.trimmed(reference.sort(ids, groups), rows)

    def seats(self, ids: Tensor, groups: int) -> Tensor:
        """ids [T, k] -> [T, k]: each assignment's place in its group's queue, from 0.

        All first choices come before any second. The seat of an id of -1 means nothing.
        """
        return reference.seats(ids, self.sort(ids.T.reshape(-1, 1), groups, ids.numel()))

    def gather(self, x: Tensor, plan: Plan) -> Tensor:
        """x [T, D] -> [N, D]: each row's token, and zeros in the spare rows."""
        return reference.gather(x, plan)

    def combine(self, rows: Tensor, plan: Plan, weights: Tensor | None = None) -> Tensor:
        """rows [N, D] -> [T, D]: the sum of each token's rows, times weights [T, k] if given.

        Weights and sums are in at least fp32.
        """
        return reference.combine(rows, plan, weights)

    def grouped_mm(
        self, a: Tensor, w: Tensor, offsets: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        """a [N, in], w [G, out, in], bias [G, out] -> [N, out], zero from row `offsets[-1]` on."""
        return reference.grouped_mm(a, w, offsets, bias)

    def grouped_mm_fp8(
        self, a: Tensor, w: Tensor, offsets: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        """`grouped_mm` of `quantize_rows` of both: a scale for each row and each output feature."""
        return reference.grouped_mm_fp8(a, w, offsets, bias)

    def grouped_weight_grad(self, a: Tensor, dy: Tensor, offsets: Tensor) -> Tensor:
        """a [N, in], dy [N, out] -> [G, out, in]: dyᵀ a over each group's rows."""
        return reference.grouped_weight_grad(a, dy, offsets)

    def expert_mlp(
        self,
        x: Tensor,
        weights: Tensor,
        plan: Plan,
        parameters: MLPParameters,
        activation: str,
        save: bool = True,
    ) -> tuple[Tensor, Tensor]:
        """x [T, D], weights [T, k] in at least fp32 -> y [T, D_out] = Σ weight · expert(x).

        `activation` is a name in `ACTIVATIONS`, or the spelling of an `activations.Formula`.
        Also returns what backward needs: the first product, [N, H or 2H], or no rows unless `save`.
        """
        return reference.expert_mlp(x, weights, plan, parameters, activation, save)

    def expert_mlp_backward(
        self,
        dy: Tensor,
        saved: Tensor,
        x: Tensor,
        weights: Tensor,
        plan: Plan,
        parameters: MLPParameters,
        activation: str,
        wanted: Sequence[bool],
    ) -> list[Tensor | None]:
        """The gradients of (x, weights, *parameters), and None for those that are not `wanted`.

        Those of the two weight matrices have their strides; the others are contiguous.
        """
        return reference.expert_mlp_backward(
            dy, saved, x, weights, plan, parameters, activation, wanted
        )

    def quantized_mm(
        self,
        a: Tensor,
        w: Quantized,
        offsets: Tensor,
        bias: Tensor | None = None,
        transposed: bool = False,
    ) -> Tensor:
        """`grouped_mm` with the weights that `w` stands for, or with their transposes."""
        return reference.quantized_mm(a, w, offsets, bias, transposed)

    def quantized_mlp(
        self,
        x: Tensor,
        weights: Tensor,
        plan: Plan,
        w_in: Quantized,
        w_out: Quantized,
        bias_in: Tensor | None,
        bias_out: Tensor | None,
        activation: str,
    ) -> Tensor:
        """The y of `expert_mlp`, for any activation. Training goes through `quantized_mm`."""
        rows = self.quantized_mm(self.gather(x, plan), w_in, plan.offsets, bias_in)
        hidden = in_torch(formula_of(activation)).forward(widened(rows)).to(x.dtype)
        return self.combine(self.quantized_mm(hidden, w_out, plan.offsets, bias_out), plan, weights)

    def glu(
        self, pre: Tensor, scales: Tensor | None, block: int, clamp: Sequence[float] | None
    ) -> Tensor:
        """pre [N, 2H], scales [N] -> [N, H]: SwiGLU, clamped if `clamp` is (limit, alpha, offset).

        A row of `pre` alternates `block` activated values and `block` linear ones.
        """
        return reference.glu(pre, scales, block, clamp)

    def glu_backward(
        self,
        dy: Tensor,
        pre: Tensor,
        scales: Tensor | None,
        block: int,
        clamp: Sequence[float] | None,
    ) -> tuple[Tensor, Tensor]:
        """The gradients of `pre` and of `scales`, which has no elements if there are none."""
        return reference.glu_backward(dy, pre, scales, block, clamp)

    def pack_signs(self, x: Tensor) -> Tensor:
        """x [n] -> uint8 [⌈n / 8⌉]: bit = (x >= 0), the first in the highest bit, padded with 0."""
        return reference.pack_signs(x)

    def unpack_signs(self, bits: Tensor, n: int) -> Tensor:
        """uint8 [⌈n / 8⌉] -> float32 [n] of ±1."""
        return reference.unpack_signs(bits, n)

    def compress_signs(self, x: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
        """float32 x, error [n] -> the packed signs of their sum, and its root mean square [].

        That scale is 0 for no elements, and not finite if an element is not.
        """
        total = x + error
        return self.pack_signs(total), reference.root_mean_square(total)

    def feed_back(self, x: Tensor, error: Tensor, scale: Tensor) -> None:
        """In place, error = x + error - scale · sign(x + error), unless `scale` is not finite."""
        reference.feed_back(x, error, scale)

    def expand_signs(self, bits: Tensor, scales: Tensor, out: Tensor) -> None:
        """uint8 bits [R, C, B], scales [R, C] -> float32 out [n] = Σ scale · sign, over R in order.

        A row has C chunks of 8B elements, each with its own scale. Those from n on are left out.
        """
        signs = self.unpack_signs(bits.flatten(), 8 * bits.numel())
        out.copy_(reference.scaled_sum(signs, scales)[: out.shape[0]])

    def quantize_rows(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """x [N, D] -> uint8 [N, D], the bits of x / scale in float8_e4m3fn, and float32 scales [N].

        A scale is the row's largest magnitude over 448, and at least float32's smallest normal.
        It is not finite if an element is not, and the row's codes are then unspecified.
        """
        return reference.quantize_rows(x)

    def dequantize_rows(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """uint8 codes [N, D], scales [N] -> [N, D] of `dtype`: code · scale, taken in float32."""
        return reference.dequantize_rows(codes, scales, dtype)


def _put_checks_in_front(cls: type[Backend]) -> None:
    """Wraps each operator that `cls` defines, or takes from a mixin."""
    inherited = [front for base in cls.__mro__ for front in vars(base).get("_fronts", {}).items()]
    cls._fronts = {}
    for operator in OPERATORS:
        method = inspect.getattr_static(cls, operator)
        front = getattr(method, "__func__", method)
        if (operator, front) not in inherited:
            front = checks.checked(getattr(Backend, operator), method)
            # A static method may be called on its class, which then stands for the backend.
            setattr(
                cls, operator, classmethod(front) if isinstance(method, staticmethod) else front
            )
        cls._fronts[operator] = front


_put_checks_in_front(Backend)


def _one_group(x: Tensor) -> Tensor:
    return torch.arange(2, device=x.device) * x.shape[0]
