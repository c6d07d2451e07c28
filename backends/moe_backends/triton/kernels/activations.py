"""The activations and their derivatives, for a product's epilogue and as kernels of their own."""

import triton
import triton.language as tl

from moe_backends.triton.kernels.indices import block, tile


@triton.jit
def activated(gate, linear, ACTIVATION: tl.constexpr, CLAMP: tl.constexpr):
    """(value, derivative by `gate`, by `linear`). NaN goes through every one.

    `linear` is 1 for an activation that is not gated. CLAMP is (limit, alpha, offset).
    """
    if ACTIVATION == "relu":
        value, slope = tl.where(gate <= 0, 0.0, gate), tl.where(gate <= 0, 0.0, 1.0)
    elif ACTIVATION == "gelu" or ACTIVATION == "geglu":
        below = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
        value, slope = gate * below, below + gate * 0.3989422804014327 * tl.exp(-0.5 * gate * gate)
    elif ACTIVATION == "silu" or ACTIVATION == "swiglu":
        sigmoid = 1 / (1 + tl.exp(-gate))
        value, slope = gate * sigmoid, sigmoid * (1 + gate * (1 - sigmoid))
    else:
        tl.static_assert(ACTIVATION == "clamped_swiglu")
        clamped = tl.where(gate > CLAMP[0], CLAMP[0], gate)
        sigmoid = 1 / (1 + tl.exp(-CLAMP[1] * clamped))
        value = clamped * sigmoid
        slope = tl.where(gate > CLAMP[0], 0.0, sigmoid * (1 + CLAMP[1] * clamped * (1 - sigmoid)))
    by_linear = value
    if ACTIVATION == "clamped_swiglu":
        beyond = tl.abs(linear) > CLAMP[0]
        by_linear = tl.where(beyond, 0.0, value)
        linear = tl.where(beyond, tl.where(linear < 0, -CLAMP[0], CLAMP[0]), linear) + CLAMP[2]
    return value * linear, slope * linear, by_linear


@triton.jit
def activated_from(pre, gap, inside, ACTIVATION: tl.constexpr, CLAMP: tl.constexpr):
    """`activated` of what `pre` points at. The linear values lie `gap` further on, if gated."""
    gate = tl.load(pre, inside, other=0.0).to(tl.float32)
    linear = 1.0 if gap is None else tl.load(pre + gap, inside, other=0.0).to(tl.float32)
    return activated(gate, linear, ACTIVATION, CLAMP)


@triton.jit
def store_gradients(
    grad, scale, pre, dpre, at, gap, inside, ACTIVATION: tl.constexpr, CLAMP: tl.constexpr
):
    """Writes `dpre` at `at`, from the gradient of scale · activation. Returns the activation."""
    value, by_gate, by_linear = activated_from(pre + at, gap, inside, ACTIVATION, CLAMP)
    tl.store(dpre + at, grad * scale * by_gate, inside)
    if gap is not None:
        tl.store(dpre + at + gap, grad * scale * by_linear, inside)
    return value


@triton.jit
def _place_in_pre(row, column, width, gap):
    """A gated row alternates `gap` activated values and `gap` linear ones."""
    at = row * width + column
    if gap is not None:
        at = 2 * at - column.to(tl.int32) % gap
    return at


@triton.jit(do_not_specialize=["rows"])
def activate(
    pre, scales,
    out,
    rows, width, gap,
    ACTIVATION: tl.constexpr, CLAMP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row_block, column_block = tile(width, COLUMNS)
    row, column = block(row_block, ROWS)[:, None], block(column_block, COLUMNS)[None, :]
    inside, at = (row < rows) & (column < width), _place_in_pre(row, column, width, gap)
    value, _, _ = activated_from(pre + at, gap, inside, ACTIVATION, CLAMP)
    if scales is not None:
        value *= tl.load(scales + row, row < rows, other=0.0).to(tl.float32)
    tl.store(out + row * width + column, value, inside)


@triton.jit(do_not_specialize=["rows"])
def activate_backward(
    dy, pre, scales,
    dpre, dscales, out,  # `out` is the forward pass's, once more.
    rows, width, gap,
    ACTIVATION: tl.constexpr, CLAMP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = block(tl.program_id(0), ROWS)[:, None]
    scale = 1.0 if scales is None else tl.load(scales + row, row < rows, other=0.0).to(tl.float32)
    dscale = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for first in range(0, width, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        inside, at = (row < rows) & (column < width), _place_in_pre(row, column, width, gap)
        grad = tl.load(dy + row * width + column, inside, other=0.0).to(tl.float32)
        value = store_gradients(grad, scale, pre, dpre, at, gap, inside, ACTIVATION, CLAMP)
        dscale += grad * value
        if out is not None:
            tl.store(out + row * width + column, value * scale, inside)
    if scales is not None:
        tl.store(dscales + row, tl.sum(dscale, 1)[:, None], row < rows)
