"""The operators on the C++ kernels. What has no kernel is inherited."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch import get_num_threads as threads

from moe_backends import checks
from moe_backends.cpu import library, torch_products
from moe_backends.cpu.library import DTYPES
from moe_backends.interface import Backend
from moe_backends.quantized import FORMATS, Quantized, levels_on
from moe_backends.records import (
    GateGradients,
    GateRule,
    Gates,
    MLPParameters,
    Plan,
    dense,
    empty_gates,
)

_NATIVE = torch.float32, torch.bfloat16  # The dtypes that every kernel takes.
_MAX_SELECTION_PASSES = 32  # The kernel makes a pass for each choice; a sort is faster past this.


class CpuBackend(Backend):
    """The C++ kernels of one instruction set, by default the fastest that runs here."""

    device_type = "cpu"

    def __init__(self, variant: str | None = None) -> None:
        self.name = f"cpu-{variant}" if variant else "cpu"
        self._named = variant

    @functools.cached_property
    def variant(self) -> str:
        return self._named or library.best_variant()

    @functools.cached_property
    def _misses_matrix_instructions(self) -> bool:
        """A backend that names its instruction set keeps to it."""
        return not self._named and bool(library.load(self.variant).moe_misses_matrix_instructions())

    def _prefers_torch(self, a: Tensor, rows: int, stack: Sequence[int]) -> bool:
        """Whether torch multiplies `a` by a stack of that shape. The C++ cannot in fp16."""
        if a.dtype == torch.bfloat16 and self._misses_matrix_instructions:
            return torch_products.are_worth_it(rows, stack[0], stack[1] * stack[2])
        return a.dtype == torch.float16

    def unavailable_reason(self, device: torch.device) -> str | None:
        return super().unavailable_reason(device) or library.why_unusable(self.variant)

    def describe(self) -> str:
        borrowed = not library.why_unusable(self.variant) and self._misses_matrix_instructions
        return f"C++ kernels, {self.variant}" + borrowed * ", with torch's large products in bf16"

    def call(self, function: str, *arguments: Any) -> None:
        """Runs a kernel. It gets the address of each tensor, or of a contiguous copy."""
        words, held = list(arguments), []
        for place, argument in enumerate(arguments):
            if isinstance(argument, Tensor):
                held.append(tensor := argument.contiguous())
                words[place] = tensor.data_ptr()
        if not (status := getattr(library.load(self.variant), function)(*words)):
            return
        if status == library.Status.OUT_OF_MEMORY:
            raise MemoryError(f"{function} could not allocate its scratch memory")
        raise checks.BadIndex(f"{function} was given an index that is out of range")

    def linear(self, x: Tensor, w: Tensor) -> Tensor:
        if not x.is_cpu or x.dtype not in _NATIVE:
            return super().linear(x, w)
        y, w = x.new_empty(x.shape[0], w.shape[0], dtype=torch.float32), dense(w)
        self.call("moe_linear", threads(), DTYPES[x.dtype], x, x.shape[0], _stack(w), y)
        return y

    def linear_weight_grad(self, x: Tensor, dy: Tensor) -> Tensor:
        if not x.is_cpu or x.dtype not in _NATIVE:
            return super().linear_weight_grad(x, dy)
        grad = x.new_empty(dy.shape[1], x.shape[1], dtype=torch.float32)
        arguments = x, x.shape[0], dy, _stack(grad)
        self.call("moe_linear_weight_grad", threads(), DTYPES[x.dtype], *arguments)
        return grad

    def gate(
        self, logits: Tensor, mask: Tensor | None, bias: Tensor | None, rule: GateRule
    ) -> Gates:
        if (gate := _gate(logits, mask, rule)) is None:
            return super().gate(logits, mask, bias, rule)
        gates = empty_gates(logits, rule.k)
        self.call("moe_gate", threads(), gate, bias, *gates)
        return gates

    def gate_backward(
        self, grads: GateGradients, logits: Tensor, mask: Tensor | None, ids: Tensor, rule: GateRule
    ) -> Tensor:
        if grads.probs is not None or (gate := _gate(logits, mask, rule)) is None:
            return super().gate_backward(grads, logits, mask, ids, rule)
        checks.check_range("ids", ids, 0, logits.shape[1])
        given = (grads.weights, ids.shape), (grads.importance, logits.shape[1:]), (grads.z, ())
        by = [logits.new_zeros(shape) if grad is None else grad for grad, shape in given]
        result = logits.new_empty(logits.shape)
        self.call("moe_gate_backward", threads(), gate, ids, *by, result)
        return result

    def top_k(self, scores: Tensor, k: int) -> Tensor:
        fits = k <= _MAX_SELECTION_PASSES and scores.numel() < 2**31
        if not scores.is_cpu or scores.dtype not in _NATIVE or not fits:
            return super().top_k(scores, k)
        ids = scores.new_empty(scores.shape[0], k, dtype=torch.int64)
        self.call("moe_top_k", threads(), scores.float(), *scores.shape, k, ids)
        return ids

    @checks.checks_values_itself
    def sort(self, ids: Tensor, groups: int, rows: int) -> Plan:
        if not ids.is_cpu:
            return super().sort(ids, groups, rows)
        plan = Plan(ids.new_empty(ids.numel()), ids.new_empty(groups + 1), *ids.shape)
        self.call("moe_sort", ids, ids.numel(), groups, plan.order, plan.offsets)
        return plan if rows == ids.numel() else checks.trimmed(plan, rows)

    def gather(self, x: Tensor, plan: Plan) -> Tensor:
        if not x.is_cpu:
            return super().gather(x, plan)
        rows = x.index_select(0, plan.order // plan.top_k)
        rows[int(plan.offsets[-1]) :] = 0  # Reading the count is free here, and saves a pass.
        return rows

    def combine(self, rows: Tensor, plan: Plan, weights: Tensor | None = None) -> Tensor:
        if not rows.is_cpu or rows.dtype not in DTYPES:
            return super().combine(rows, plan, weights)
        live = int(plan.offsets[-1])  # This takes half the steps of `row_of_assignment`.
        row_of = plan.order.new_full((plan.tokens * plan.top_k,), -1)
        row_of.scatter_(0, plan.order[:live], torch.arange(live, device=rows.device))
        y = rows.new_empty(plan.tokens, rows.shape[1])
        arguments = rows, row_of, weights, plan.tokens, plan.top_k, y.shape[1], y
        self.call("moe_combine", threads(), DTYPES[rows.dtype], *arguments)
        return y

    def grouped_mm(
        self, a: Tensor, w: Tensor, offsets: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        if not a.is_cpu or a.dtype not in DTYPES:
            return super().grouped_mm(a, w, offsets, bias)
        if self._prefers_torch(a, a.shape[0], w.shape):
            return torch_products.grouped_mm(a, w, offsets, bias)
        y, w = a.new_empty(a.shape[0], w.shape[1]), dense(w)
        y[int(offsets[-1]) :] = 0
        arguments = offsets, w.shape[0], a, _stack(w), bias, y
        self.call("moe_grouped_mm", threads(), DTYPES[a.dtype], *arguments)
        return y

    def grouped_weight_grad(self, a: Tensor, dy: Tensor, offsets: Tensor) -> Tensor:
        if not a.is_cpu or a.dtype not in DTYPES:
            return super().grouped_weight_grad(a, dy, offsets)
        shape = offsets.shape[0] - 1, dy.shape[1], a.shape[1]
        if self._prefers_torch(a, a.shape[0], shape):
            return torch_products.grouped_weight_grad(a, dy, offsets)
        grad = a.new_empty(shape)
        arguments = offsets, shape[0], a, dy, _stack(grad)
        self.call("moe_grouped_weight_grad", threads(), DTYPES[a.dtype], *arguments)
        return grad

    @checks.checks_values_itself
    def expert_mlp(
        self,
        x: Tensor,
        weights: Tensor,
        plan: Plan,
        parameters: MLPParameters,
        activation: str,
        save: bool = True,
    ) -> tuple[Tensor, Tensor]:
        if not x.is_cpu or x.dtype not in DTYPES:
            checks.check_plan(plan)
            return super().expert_mlp(x, weights, plan, parameters, activation, save)
        mlp, parameters = _mlp(x, weights, plan, parameters, activation)
        if self._prefers_torch(x, rows := plan.order.shape[0], parameters.w_out.shape):
            checks.check_plan(plan)
            return torch_products.expert_mlp(self, x, weights, plan, parameters, activation, save)
        y = x.new_empty(plan.tokens, parameters.w_out.shape[1])
        sums = y if y.dtype == torch.float32 else weights.new_empty(y.shape)
        saved = x.new_empty(rows if save else 0, parameters.w_in.shape[1])
        arguments = mlp, y, sums, saved if save else None
        self.call("moe_expert_mlp", threads(), DTYPES[x.dtype], *arguments)
        return y, saved

    @checks.checks_values_itself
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
        if not x.is_cpu or x.dtype not in DTYPES:
            checks.check_plan(plan)
            return super().expert_mlp_backward(*inputs, parameters, activation, wanted)
        mlp, parameters = _mlp(x, weights, plan, parameters, activation)
        if self._prefers_torch(x, plan.order.shape[0], parameters.w_out.shape):
            checks.check_plan(plan)
            return torch_products.expert_mlp_backward(self, *inputs, parameters, activation, wanted)
        dx = x.new_empty(x.shape) if wanted[0] else None
        sums = dx if dx is None or dx.dtype == torch.float32 else weights.new_empty(x.shape)
        dweights = weights.new_zeros(weights.shape) if wanted[1] else None
        dparameters = [
            torch.empty_like(parameter) if want and parameter is not None else None
            for parameter, want in zip(parameters, wanted[2:], strict=True)
        ]
        # These are written in place even if they are transposed, so `call` must not copy them.
        addresses = [None if grad is None else grad.data_ptr() for grad in dparameters]
        arguments = mlp, dy, saved, dx, sums, dweights, *addresses
        self.call("moe_expert_mlp_backward", threads(), DTYPES[x.dtype], *arguments)
        return [dx, dweights, *dparameters]

    def quantized_mm(
        self,
        a: Tensor,
        w: Quantized,
        offsets: Tensor,
        bias: Tensor | None = None,
        transposed: bool = False,
    ) -> Tensor:
        if not a.is_cpu or a.dtype not in DTYPES:
            return super().quantized_mm(a, w, offsets, bias, transposed)
        if a.dtype == torch.float16:
            bias = None if bias is None else bias.float()
            return self.quantized_mm(a.float(), w, offsets, bias, transposed).half()
        stack, coding = _coded(w, transposed)
        y = a.new_empty(a.shape[0], stack.lines)
        y[int(offsets[-1]) :] = 0
        arguments = offsets, w.shape[0], a, stack, coding, bias, y
        self.call("moe_quantized_mm", threads(), DTYPES[a.dtype], *arguments)
        return y

    @checks.checks_values_itself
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
        if not x.is_cpu or x.dtype not in _NATIVE:
            checks.check_plan(plan)
            return super().quantized_mlp(
                x, weights, plan, w_in, w_out, bias_in, bias_out, activation
            )
        (first, coding_in), (second, coding_out) = _coded(w_in), _coded(w_out)
        mlp = _mlp_argument(x, weights, plan, (first, second), (bias_in, bias_out), activation)
        y = x.new_empty(plan.tokens, w_out.shape[1])
        sums = y if y.dtype == torch.float32 else weights.new_empty(y.shape)
        self.call(
            "moe_quantized_mlp", threads(), DTYPES[x.dtype], mlp, coding_in, coding_out, y, sums
        )
        return y

    def pack_signs(self, x: Tensor) -> Tensor:
        if not x.is_cpu or x.dtype != torch.float32:
            return super().pack_signs(x)
        bits = x.new_empty((x.numel() + 7) // 8, dtype=torch.uint8)
        self.call("moe_pack_signs", threads(), x, x.numel(), bits)
        return bits

    def unpack_signs(self, bits: Tensor, n: int) -> Tensor:
        if not bits.is_cpu:
            return super().unpack_signs(bits, n)
        signs = bits.new_empty(n, dtype=torch.float32)
        self.call("moe_expand_signs", threads(), bits, signs.new_ones(1), 1, 1, len(bits), n, signs)
        return signs

    def compress_signs(self, x: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
        if not x.is_cpu:
            return super().compress_signs(x, error)
        bits, scale = x.new_empty((len(x) + 7) // 8, dtype=torch.uint8), x.new_empty(())
        self.call("moe_compress_signs", threads(), x, error, len(x), bits, scale)
        return bits, scale

    def feed_back(self, x: Tensor, error: Tensor, scale: Tensor) -> None:
        if not x.is_cpu:
            return super().feed_back(x, error, scale)
        return self.call("moe_feed_back", threads(), x, error, len(x), scale)

    def expand_signs(self, bits: Tensor, scales: Tensor, out: Tensor) -> None:
        if not out.is_cpu:
            return super().expand_signs(bits, scales, out)
        return self.call("moe_expand_signs", threads(), bits, scales, *bits.shape, len(out), out)

    def quantize_rows(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if not x.is_cpu or x.dtype not in _NATIVE:
            return super().quantize_rows(x)
        codes = x.new_empty(x.shape, dtype=torch.uint8)
        scales = x.new_empty(len(x), dtype=torch.float32)
        self.call("moe_quantize_rows", threads(), DTYPES[x.dtype], x, *x.shape, codes, scales)
        return codes, scales

    def dequantize_rows(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        if not codes.is_cpu or dtype not in _NATIVE:
            return super().dequantize_rows(codes, scales, dtype)
        x = codes.new_empty(codes.shape, dtype=dtype)
        self.call("moe_dequantize_rows", threads(), DTYPES[dtype], codes, scales, *x.shape, x)
        return x


def _stack(w: Tensor) -> library.StackArgument:
    """A `dense` stack of matrices, or one such matrix."""
    return library.StackArgument(w.data_ptr(), w.shape[-2], w.shape[-1], not w.is_contiguous())


def _coded(
    w: Quantized, transposed: bool = False
) -> tuple[library.StackArgument, library.CodingArgument]:
    codes, scales = w.codes.contiguous(), w.scales.contiguous()
    levels = levels_on(w.format, codes.device)
    sizes = (w.columns, codes.shape[1]) if transposed else (codes.shape[1], w.columns)
    kind = library.CodingArgument.KINDS.index(FORMATS[w.format].byte)
    coding = library.CodingArgument(kind, w.block, scales.data_ptr(), levels.data_ptr())
    coding.held = codes, scales  # The addresses are valid for as long as the argument lives.
    return library.StackArgument(codes.data_ptr(), *sizes, transposed), coding


def _gate(logits: Tensor, mask: Tensor | None, rule: GateRule) -> library.GateArgument | None:
    """The gate kernels' argument, or None if they do not serve this call."""
    usual = not rule.sigmoid and rule.k <= _MAX_SELECTION_PASSES and logits.numel() < 2**31
    if not (usual and logits.is_cpu and logits.dtype == torch.float32):
        return None
    held = [None if t is None else t.contiguous() for t in (logits, mask)]
    addresses = [None if t is None else t.data_ptr() for t in held]
    gate = library.GateArgument(*logits.shape, rule.k, rule.normalize, rule.scale, *addresses)
    gate.held = held  # The addresses are valid for as long as the argument lives.
    return gate


def _mlp(
    x: Tensor, weights: Tensor, plan: Plan, parameters: MLPParameters, activation: str
) -> tuple[library.MlpArgument, MLPParameters]:
    """The expert MLP's argument, and the parameters in the layout that it points to."""
    w_in, w_out = dense(parameters.w_in), dense(parameters.w_out)
    mlp = _mlp_argument(x, weights, plan, (_stack(w_in), _stack(w_out)), parameters[2:], activation)
    return mlp, MLPParameters(w_in, w_out, *mlp.held[-2:])


def _mlp_argument(
    x: Tensor,
    weights: Tensor,
    plan: Plan,
    stacks: Sequence[library.StackArgument],
    biases: Sequence[Tensor | None],
    activation: str,
) -> library.MlpArgument:
    """The caller keeps the `stacks` alive."""
    inputs = plan.offsets, plan.order, weights, x, *biases
    held = [None if t is None else t.contiguous() for t in inputs]
    mlp = library.MlpArgument(
        plan.tokens,
        plan.top_k,
        plan.offsets.shape[0] - 1,
        plan.order.shape[0],
        library.activation_argument(activation),
        *[None if t is None else t.data_ptr() for t in held],
        *stacks,
    )
    mlp.held = held  # The addresses are valid for as long as the argument lives.
    return mlp
