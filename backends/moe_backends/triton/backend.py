"""The operators on the Triton kernels. What has no kernel is inherited."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moe_backends import checks
from moe_backends.quantized import Quantized
from moe_backends.records import (
    FP8,
    GateGradients,
    GateRule,
    Gates,
    MLPParameters,
    Plan,
    dense,
    widened,
)
from moe_backends.triton import activations, dispatch, expert_mlp, gating, packing
from moe_backends.triton.activations import Unit
from moe_backends.triton.family import Family
from moe_backends.triton.products import Products, Rows

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class TritonBackend(Family):
    """The base of `cuda`, `rocm` and `xpu`."""

    def linear(self, x: Tensor, w: Tensor) -> Tensor:
        return self._wide_mm(x, w.T)

    def linear_weight_grad(self, x: Tensor, dy: Tensor) -> Tensor:
        return self._wide_mm(dy.T, x)

    def _wide_mm(self, a: Tensor, b: Tensor) -> Tensor:
        """a b in at least fp32. With one group, the vendor's library is the better kernel."""
        return widened(a) @ widened(b)

    def gate(
        self, logits: Tensor, mask: Tensor | None, bias: Tensor | None, rule: GateRule
    ) -> Gates:
        if logits.dtype not in DTYPES or not gating.fits(logits, rule.k):
            return super().gate(logits, mask, bias, rule)
        return gating.gate(self.architecture(logits.device), logits, mask, bias, rule)

    def gate_backward(
        self, grads: GateGradients, logits: Tensor, mask: Tensor | None, ids: Tensor, rule: GateRule
    ) -> Tensor:
        if logits.dtype not in DTYPES or not gating.fits(logits, rule.k):
            return super().gate_backward(grads, logits, mask, ids, rule)
        return gating.gate_backward(self.architecture(ids.device), grads, logits, mask, ids, rule)

    def top_k(self, scores: Tensor, k: int) -> Tensor:
        if scores.dtype not in DTYPES or not gating.fits(scores, k):
            return super().top_k(scores, k)
        return gating.top_k(self.architecture(scores.device), scores, k)

    def sort(self, ids: Tensor, groups: int, rows: int) -> Plan:
        if groups > dispatch.MAX_GROUPS:
            return super().sort(ids, groups, rows)
        return checks.trimmed(dispatch.sort(self.architecture(ids.device), ids, groups), rows)

    def seats(self, ids: Tensor, groups: int) -> Tensor:
        if groups > dispatch.MAX_GROUPS:
            return super().seats(ids, groups)
        return dispatch.seats(self.architecture(ids.device), ids, groups)

    def gather(self, x: Tensor, plan: Plan) -> Tensor:
        if x.dtype not in DTYPES:
            return super().gather(x, plan)
        arch = self.architecture(x.device)
        return dispatch.gather(arch, x, dispatch.index_rows(arch, plan).token_of_row)

    def combine(self, rows: Tensor, plan: Plan, weights: Tensor | None = None) -> Tensor:
        if rows.dtype not in DTYPES:
            return super().combine(rows, plan, weights)
        arch = self.architecture(rows.device)
        return dispatch.combine(arch, rows, dispatch.index_rows(arch, plan), weights)

    def grouped_mm(
        self, a: Tensor, w: Tensor, offsets: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        if a.dtype not in DTYPES:
            return super().grouped_mm(a, w, offsets, bias)
        a, w = a.contiguous(), dense(w)
        products = self._products(offsets, [a, w], bias is not None)
        return products.with_zero_spare_rows(products.product(Rows(a), w, bias))

    def grouped_mm_fp8(
        self, a: Tensor, w: Tensor, offsets: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        arch = self.architecture(a.device)
        if not self.supports(a.device, FP8):
            raise TypeError(
                f"fp8 is asked for, but backend {self.name!r} has no fp8 products on {arch.name}; "
                "leave it off, or emulate it with backend 'reference'"
            )
        if a.dtype not in DTYPES:
            return super().grouped_mm_fp8(a, w, offsets, bias)
        return Products(arch, offsets).fp8_product(a, w, bias)

    def grouped_weight_grad(self, a: Tensor, dy: Tensor, offsets: Tensor) -> Tensor:
        if a.dtype not in DTYPES:
            return super().grouped_weight_grad(a, dy, offsets)
        a, dy = a.contiguous(), dy.contiguous()
        return self._products(offsets, [a, dy], False).weight_gradient(Rows(dy), Rows(a))

    def expert_mlp(
        self,
        x: Tensor,
        weights: Tensor,
        plan: Plan,
        parameters: MLPParameters,
        activation: str,
        save: bool = True,
    ) -> tuple[Tensor, Tensor]:
        if x.dtype not in DTYPES:
            return super().expert_mlp(x, weights, plan, parameters, activation, save)
        products, parameters = self._for_mlp(plan, parameters)
        return expert_mlp.forward(products, x, weights, plan, parameters, activation, save)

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
        inputs = dy, saved, x, weights, plan
        if x.dtype not in DTYPES:
            return super().expert_mlp_backward(*inputs, parameters, activation, wanted)
        products, parameters = self._for_mlp(plan, parameters)
        return expert_mlp.backward(products, *inputs, parameters, activation, wanted)

    def quantized_mm(
        self,
        a: Tensor,
        w: Quantized,
        offsets: Tensor,
        bias: Tensor | None = None,
        transposed: bool = False,
    ) -> Tensor:
        if a.dtype not in DTYPES:
            return super().quantized_mm(a, w, offsets, bias, transposed)
        products = Products(self.architecture(a.device), offsets)
        return products.quantized_product(Rows(a.contiguous()), w, bias, transposed)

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
        if x.dtype not in DTYPES:
            return super().quantized_mlp(
                x, weights, plan, w_in, w_out, bias_in, bias_out, activation
            )
        arch, unit = self.architecture(x.device), Unit.of_experts(activation, w_out.columns)
        products, index = (
            Products(arch, plan.offsets),
            dispatch.index_rows(arch, plan, from_sort=True),
        )
        pre = products.quantized_product(products.gathered(x, index.token_of_row), w_in, bias_in)
        hidden = Rows(activations.activate(arch, pre, None, unit))
        return dispatch.combine(
            arch, products.quantized_product(hidden, w_out, bias_out), index, weights
        )

    def _for_mlp(self, plan: Plan, parameters: MLPParameters) -> tuple[Products, MLPParameters]:
        w_in, w_out, *biases = parameters
        w_in, w_out, biased = dense(w_in), dense(w_out), any(b is not None for b in biases)
        products = self._products(plan.offsets, [w_in, w_out, plan.order], biased)
        return products, MLPParameters(w_in, w_out, *biases)

    def glu(
        self, pre: Tensor, scales: Tensor | None, block: int, clamp: Sequence[float] | None
    ) -> Tensor:
        if pre.dtype not in DTYPES:
            return super().glu(pre, scales, block, clamp)
        unit = Unit.of_glu(pre, block, clamp)
        return activations.activate(self.architecture(pre.device), pre, scales, unit)

    def glu_backward(
        self,
        dy: Tensor,
        pre: Tensor,
        scales: Tensor | None,
        block: int,
        clamp: Sequence[float] | None,
    ) -> tuple[Tensor, Tensor]:
        if pre.dtype not in DTYPES:
            return super().glu_backward(dy, pre, scales, block, clamp)
        arch, unit = self.architecture(pre.device), Unit.of_glu(pre, block, clamp)
        return activations.activate_backward(arch, dy, pre, scales, unit, None)

    def pack_signs(self, x: Tensor) -> Tensor:
        if x.dtype not in DTYPES:
            return super().pack_signs(x)
        return packing.pack_signs(self.architecture(x.device), x, None)[0]

    def unpack_signs(self, bits: Tensor, n: int) -> Tensor:
        signs = bits.new_empty(n, dtype=torch.float32)
        return packing.expand_signs(self.architecture(bits.device), bits[None, None], None, signs)

    def compress_signs(self, x: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
        bits, squares = packing.pack_signs(self.architecture(x.device), x, error)
        return bits, (squares.sum() / max(x.numel(), 1)).sqrt()

    def feed_back(self, x: Tensor, error: Tensor, scale: Tensor) -> None:
        packing.feed_back(self.architecture(x.device), x, error, scale)

    def expand_signs(self, bits: Tensor, scales: Tensor, out: Tensor) -> None:
        packing.expand_signs(self.architecture(out.device), bits, scales, out)

    def quantize_rows(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if x.dtype not in DTYPES:
            return super().quantize_rows(x)
        return packing.quantize_rows(self.architecture(x.device), x)

    def dequantize_rows(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype not in DTYPES:
            return super().dequantize_rows(codes, scales, dtype)
        return packing.dequantize_rows(self.architecture(codes.device), codes, scales, dtype)
