"""Products with quantised weights. Those are frozen, so backward keeps nothing but them."""

from typing import Any, NamedTuple

from torch import Tensor

from moe_backends import Backend, Plan
from moe_backends.quantized import Quantized
from moe_backends.records import as_dtype, sum_dtype
from moe_integrations.ops.grouped import bias_gradient
from moe_integrations.ops.library import Operator, saving


class QuantizedParameters(NamedTuple):
    """As `MLPParameters`. Both stacks have one format and one block."""

    w_in: Quantized
    w_out: Quantized
    bias_in: Tensor | None = None
    bias_out: Tensor | None = None


def quantized_mm(
    a: Tensor, w: Quantized, offsets: Tensor, bias: Tensor | None, backend: str
) -> Tensor:
    """a [N, in], w [G, out, in], offsets [G + 1], bias [G, out] -> [N, out]."""
    return _quantized_mm(a, bias, offsets, *w, backend, False)


def quantized_mlp(
    x: Tensor,
    weights: Tensor,
    plan: Plan,
    parameters: QuantizedParameters,
    activation: str,
    backend: str,
) -> Tensor:
    """x [T, D], weights [T, k] -> [T, D_out] = Σ weight · expert(x). It has no backward."""
    w_in, w_out, *biases = parameters
    routing = as_dtype(weights, sum_dtype(x.dtype)), plan.order, plan.offsets
    return _quantized_mlp(x, *routing, *biases, *w_in[:2], *w_out, activation, backend)


@Operator
def _quantized_mm(
    a: Tensor,
    bias: Tensor | None,
    offsets: Tensor,
    codes: Tensor,
    scales: Tensor,
    format: str,
    block: int,
    columns: int,
    backend: Backend,
    transposed: bool,
) -> Tensor:
    w = Quantized(codes, scales, format, block, columns)
    return backend.quantized_mm(a, w, offsets, bias, transposed)


@Operator
def _quantized_mlp(
    x: Tensor,
    weights: Tensor,
    order: Tensor,
    offsets: Tensor,
    bias_in: Tensor | None,
    bias_out: Tensor | None,
    codes_in: Tensor,
    scales_in: Tensor,
    codes_out: Tensor,
    scales_out: Tensor,
    format: str,
    block: int,
    hidden_dim: int,
    activation: str,
    backend: Backend,
) -> Tensor:
    w_in = Quantized(codes_in, scales_in, format, block, x.shape[1])
    w_out = Quantized(codes_out, scales_out, format, block, hidden_dim)
    plan = Plan(order, offsets, *weights.shape)
    return backend.quantized_mlp(x, weights, plan, w_in, w_out, bias_in, bias_out, activation)


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (offsets, *stack), (*layout, backend, transposed) = ctx.saved_tensors, ctx.rest
    da = dbias = None
    if ctx.needs_input_grad[0]:
        da = _quantized_mm(dy, None, offsets, *stack, *layout, backend, not transposed)
    if ctx.needs_input_grad[1]:
        dbias = bias_gradient(dy, offsets, backend)
    return da, dbias, *[None] * 8


@_quantized_mm.register_fake
def _shape(a: Tensor, *rest: Any) -> Tensor:
    return a.new_empty(a.shape[0], Quantized(*rest[2:7]).shape[2 if rest[-1] else 1])


_quantized_mm.register_autograd(_backward, saving(2, 5))
_quantized_mlp.register_fake(lambda x, *rest: x.new_empty(x.shape[0], rest[7].shape[1]))
