"""Gated activations, with TransformerEngine's meaning. Backward recomputes them from the input."""

from typing import Any

from torch import Tensor, nn

from moe_backends import Backend
from moe_integrations._checks import check_backend, check_int, check_number
from moe_integrations.ops.library import Operator, saving


class _GatedUnit(nn.Module):
    def __init__(self, *, glu_interleave_size: int | None = None, backend: str = "auto") -> None:
        super().__init__()
        check_backend(backend)
        if glu_interleave_size is not None:
            check_int("glu_interleave_size", glu_interleave_size)
        self.glu_interleave_size, self.backend = glu_interleave_size, backend

    def _activate(self, x: Tensor, scales: Tensor | None, clamp: list[float] | None) -> Tensor:
        if not x.is_floating_point():
            raise TypeError(f"x has dtype {x.dtype}; it must be a floating-point one")
        width = x.shape[-1]
        block = self.glu_interleave_size or max(width // 2, 1)
        if width == 0 or width % (2 * block):
            raise ValueError(
                f"x has width {width}; with glu_interleave_size={self.glu_interleave_size} "
                f"it must be a multiple of {2 * (self.glu_interleave_size or 1)}"
            )
        y = _glu(x.reshape(-1, width), scales, block, clamp, self.backend)
        return y.view(*x.shape[:-1], width // 2)


class SwiGLU(_GatedUnit):
    """silu(a) · b, where a is the first half of the last dimension and b the second.

    With `glu_interleave_size=g`, the input alternates g values of a and g values of b.
    """

    def forward(self, x: Tensor) -> Tensor:
        """[..., 2H] -> [..., H]"""
        return self._activate(x, None, None)


class ScaledSwiGLU(_GatedUnit):
    """`SwiGLU` times a scale for each row, such as its routing weight."""

    def forward(self, x: Tensor, scales: Tensor) -> Tensor:
        """x [..., 2H], scales [...] -> [..., H]"""
        if scales.shape != x.shape[:-1]:
            raise ValueError(
                f"scales has shape {list(scales.shape)}; it must be {list(x.shape[:-1])}"
            )
        return self._activate(x, scales.flatten().to(x.dtype), None)


class ClampedSwiGLU(_GatedUnit):
    """a · sigmoid(alpha · a) · (b + glu_linear_offset), with a <= limit and |b| <= limit."""

    def __init__(
        self,
        *,
        limit: float = 7.0,
        alpha: float = 1.702,
        glu_linear_offset: float = 1.0,
        glu_interleave_size: int | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(glu_interleave_size=glu_interleave_size, backend=backend)
        check_number("limit", limit, 0)
        check_number("alpha", alpha)
        check_number("glu_linear_offset", glu_linear_offset)
        self.limit, self.alpha, self.glu_linear_offset = limit, alpha, glu_linear_offset

    def forward(self, x: Tensor) -> Tensor:
        """[..., 2H] -> [..., H]"""
        return self._activate(x, None, [self.limit, self.alpha, self.glu_linear_offset])


def scaled_swiglu(pre: Tensor, scales: Tensor, backend: str) -> Tensor:
    """pre [N, 2H], scales [N] -> [N, H]"""
    return _glu(pre, scales.to(pre.dtype), pre.shape[1] // 2, None, backend)


@Operator
def _glu(
    pre: Tensor, scales: Tensor | None, block: int, clamp: list[float] | None, backend: Backend
) -> Tensor:
    return backend.glu(pre, scales, block, clamp)


@Operator
def _glu_backward(
    dy: Tensor,
    pre: Tensor,
    scales: Tensor | None,
    block: int,
    clamp: list[float] | None,
    backend: Backend,
) -> tuple[Tensor, Tensor]:
    return backend.glu_backward(dy, pre, scales, block, clamp)


def _backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    pre, scales = ctx.saved_tensors
    dpre, dscales = _glu_backward(dy, pre, scales, *ctx.rest)
    return dpre, None if scales is None else dscales, None, None, None


_glu.register_autograd(_backward, saving(0, 2))
_glu.register_fake(lambda pre, *_: pre.new_empty(pre.shape[0], pre.shape[1] // 2))
_glu_backward.register_fake(
    lambda dy, pre, scales, *_: (
        pre.new_empty(pre.shape),
        pre.new_empty(0 if scales is None else pre.shape[0]),
    )
)
