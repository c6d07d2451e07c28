"""Matrix products in which each group of rows has its own weights."""

from typing import Any

import torch
from torch import Tensor, nn

from moe_backends import Backend
from moe_backends.records import dense
from moe_integrations._checks import check_backend, check_int
from moe_integrations.ops.library import Operator, autocast, saving
from moe_integrations.ops.tokens import offsets_of


class GroupedLinear(nn.Module):
    """A linear layer for each group: `weight [G, out, in]` and `bias [G, out]`.

    With `scale_bias`, a row's bias is multiplied by its scale. That keeps a routing weight which
    was applied before this layer, as `ScaledSwiGLU` does, equal to one applied after it.

    With `fp8`, the products for the output and for the input's gradient round both operands to
    fp8, with a scale for each row. Parameters and their gradients keep their dtype.
    """

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        scale_bias: bool = False,
        fp8: bool = False,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_backend(backend)
        check_int("num_groups", num_groups)
        check_int("in_features", in_features)
        check_int("out_features", out_features)
        if scale_bias and not bias:
            raise ValueError("scale_bias is True, which needs bias=True")
        self.num_groups, self.in_features, self.out_features = num_groups, in_features, out_features
        self.scale_bias, self.fp8, self.backend = scale_bias, fp8, backend
        weight = torch.empty(num_groups, out_features, in_features, device=device, dtype=dtype)
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(weight.new_empty(num_groups, out_features)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.weight, -(self.in_features**-0.5), self.in_features**-0.5)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, rows: Tensor, counts: Tensor, scales: Tensor | None = None) -> Tensor:
        """rows [N, in] sorted by group, counts [G] that add up to N, scales [N] -> [N, out]."""
        if rows.ndim != 2 or rows.shape[1] != self.in_features:
            raise ValueError(
                f"rows has shape {list(rows.shape)}; it must be [N, {self.in_features}]"
            )
        counts = torch.as_tensor(counts)
        if scales is not None and scales.shape != rows.shape[:1]:
            raise ValueError(f"scales has shape {list(scales.shape)}; it must be [{len(rows)}]")
        if counts.shape != (self.num_groups,):
            raise ValueError(
                f"counts has shape {list(counts.shape)}; it must be [{self.num_groups}]"
            )
        if (scales is not None) != self.scale_bias:
            raise ValueError(
                f"scale_bias is {self.scale_bias}; give scales if and only if it is True"
            )
        offsets = offsets_of(counts, rows.shape[0]).to(rows.device)
        rows, weight = autocast(rows), autocast(self.weight)
        bias = None if self.bias is None else autocast(self.bias)
        if scales is None or bias is None:
            return grouped_mm(rows, weight, offsets, bias, self.backend, self.fp8)
        scaled_bias = grouped_mm(
            scales.to(rows)[:, None], bias[..., None], offsets, None, self.backend
        )
        return grouped_mm(rows, weight, offsets, None, self.backend, self.fp8) + scaled_bias

    def extra_repr(self) -> str:
        sizes = f"{self.num_groups}, {self.in_features}, {self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"


def grouped_mm(
    a: Tensor, w: Tensor, offsets: Tensor, bias: Tensor | None, backend: str, fp8: bool = False
) -> Tensor:
    """a [N, in], w [G, out, in], offsets [G + 1], bias [G, out] -> [N, out]."""
    return _grouped_mm(a, dense(w), offsets, bias, backend, fp8)


@Operator
def _grouped_mm(
    a: Tensor, w: Tensor, offsets: Tensor, bias: Tensor | None, backend: Backend, fp8: bool
) -> Tensor:
    return (backend.grouped_mm_fp8 if fp8 else backend.grouped_mm)(a, w, offsets, bias)


@Operator
def _grouped_weight_grad(a: Tensor, dy: Tensor, offsets: Tensor, backend: Backend) -> Tensor:
    return backend.grouped_weight_grad(a, dy, offsets)


def bias_gradient(dy: Tensor, offsets: Tensor, backend: str) -> Tensor:
    """dy [N, out] -> [G, out], the sum of each group's rows."""
    return _grouped_weight_grad(dy, dy.new_ones(dy.shape[0], 1), offsets, backend)[:, 0]


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (a, w, offsets, _), (backend, fp8) = ctx.saved_tensors, ctx.rest
    da = dw = dbias = None
    if ctx.needs_input_grad[0]:
        da = _grouped_mm(dy, w.mT, offsets, None, backend, fp8)
    if ctx.needs_input_grad[1] and w.is_contiguous():
        dw = _grouped_weight_grad(a, dy, offsets, backend)
    elif ctx.needs_input_grad[1]:  # Autograd would copy a gradient that is not laid out as w is.
        dw = _grouped_weight_grad(dy, a, offsets, backend).mT
    if ctx.needs_input_grad[3]:
        dbias = bias_gradient(dy, offsets, backend)
    return da, dw, None, dbias, None, None


_grouped_mm.register_autograd(_backward, saving(0, 4))
_grouped_mm.register_fake(lambda a, w, *_: a.new_empty(a.shape[0], w.shape[1]))
_grouped_weight_grad.register_fake(
    lambda a, dy, offsets, _: a.new_empty(offsets.shape[0] - 1, dy.shape[1], a.shape[1])
)
