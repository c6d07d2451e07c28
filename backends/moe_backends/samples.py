"""A few calls of each operator, shaped like a real model's: they launch the same kernels.

Widths are multiples of 16, as Triton compiles those apart. The groups are uneven, one is empty,
and some rows are spare. No global generator is touched.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moe_backends import reference
from moe_backends.activations import DEFAULT_CLAMP, formula_of
from moe_backends.quantized import quantize
from moe_backends.records import GateGradients, GateRule, MLPParameters, Plan, sum_dtype

TRAINING, DECODING = 150, 3  # Tokens.
EXPERTS, K, MODEL_DIM, HIDDEN_DIM = 3, 2, 144, 80
SIGNS = 4800

Call = tuple[Any, ...]


def calls(
    operator: str,
    dtype: torch.dtype,
    activation: str = "swiglu",
    biased: bool = False,
    format: str = "int4",
) -> list[Call]:
    """The arguments of each call, on the CPU. If `biased`, the grouped products have biases."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int, dtype: torch.dtype = dtype, scale: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return (scale * values).to(dtype)

    def wide(*shape: int) -> Tensor:
        return draw(*shape, dtype=sum_dtype(dtype))

    def single(*shape: int) -> Tensor:
        return draw(*shape, dtype=torch.float32)

    def ids(tokens: int = TRAINING) -> Tensor:
        return torch.tensor([0, 2, 0, -1, 0], device="cpu").repeat(tokens)[: K * tokens].view(-1, K)

    def plan(tokens: int = TRAINING) -> Plan:
        return reference.sort(ids(tokens), EXPERTS)

    def rows(width: int = MODEL_DIM) -> Tensor:
        return draw(K * TRAINING, width)

    def matrices(height: int, width: int) -> Tensor:
        return draw(EXPERTS, height, width, scale=width**-0.5)

    def bias(width: int) -> Tensor | None:
        return draw(EXPERTS, width) if biased else None

    def mlp(tokens: int) -> Call:
        pre_dim = HIDDEN_DIM * (2 if formula_of(activation).gated else 1)
        w_in, w_out = matrices(pre_dim, MODEL_DIM), matrices(MODEL_DIM, HIDDEN_DIM)
        parameters = MLPParameters(w_in, w_out, bias(pre_dim), bias(MODEL_DIM))
        return draw(tokens, MODEL_DIM), wide(tokens, K), plan(tokens), parameters, activation

    def mlp_backward() -> Call:
        inputs = mlp(TRAINING)
        saved = 4 * rows(inputs[3].w_in.shape[1])  # Past the limits that models have.
        return draw(TRAINING, MODEL_DIM), saved, *inputs, [True] * 4 + [biased] * 2

    def quantized_mlp(tokens: int) -> Call:
        *inputs, (w_in, w_out, *biases), _ = mlp(tokens)
        return *inputs, quantize(w_in, format), quantize(w_out, format), *biases, activation

    def quantized_products() -> list[Call]:
        ((a, w, offsets, added),) = product()
        forward = a, quantize(w, format), offsets, added, False
        return [forward, (rows(HIDDEN_DIM), forward[1], offsets, None, True)]

    def logits() -> Tensor:
        """Far enough apart that rounding cannot change the choice."""
        return (single(TRAINING, 64).argsort(1) / 8).to(dtype)

    def gate_backward() -> Call:
        grads, values = GateGradients(wide(TRAINING, K), None, wide(64), wide()), logits()
        return grads, values, None, reference.top_k(values, K), rule

    def bits() -> Tensor:
        return reference.pack_signs(single(SIGNS))

    def product() -> list[Call]:
        return [(rows(), matrices(HIDDEN_DIM, MODEL_DIM), plan().offsets, bias(HIDDEN_DIM))]

    rule = GateRule(K, normalize=True)
    makers: dict[str, Callable[[], list[Call]]] = {
        "linear": lambda: [(rows(), draw(64, MODEL_DIM))],
        "linear_weight_grad": lambda: [(rows(), rows(64))],
        "gate": lambda: [(logits(), None, None, rule)],
        "gate_backward": lambda: [gate_backward()],
        "top_k": lambda: [(logits(), K)],
        "sort": lambda: [(ids(tokens), EXPERTS, K * tokens) for tokens in (TRAINING, DECODING)],
        "seats": lambda: [(ids().clamp(min=0), EXPERTS)],
        "gather": lambda: [(draw(TRAINING, MODEL_DIM), plan())],
        "combine": lambda: [(rows(), plan(), wide(TRAINING, K))],
        "grouped_mm": product,
        "grouped_mm_fp8": product,
        "grouped_weight_grad": lambda: [(rows(), rows(HIDDEN_DIM), plan().offsets)],
        "glu": lambda: [(rows(2 * HIDDEN_DIM), draw(K * TRAINING), HIDDEN_DIM, DEFAULT_CLAMP)],
        "glu_backward": lambda: [(rows(HIDDEN_DIM), *calls("glu", dtype)[0])],
        "expert_mlp": lambda: [(*mlp(TRAINING), True), (*mlp(DECODING), False)],
        "expert_mlp_backward": lambda: [mlp_backward()],
        "quantized_mm": quantized_products,
        "quantized_mlp": lambda: [quantized_mlp(TRAINING), quantized_mlp(DECODING)],
        "pack_signs": lambda: [(draw(SIGNS),)],
        "unpack_signs": lambda: [(bits(), SIGNS)],
        "compress_signs": lambda: [(single(SIGNS), single(SIGNS))],
        "feed_back": lambda: [(single(SIGNS), single(SIGNS), single())],
        "expand_signs": lambda: [(bits().view(2, 3, -1), single(2, 3), single(SIGNS // 2))],
        "quantize_rows": lambda: [(rows(),)],
        "dequantize_rows": lambda: [(*reference.quantize_rows(rows()), dtype)],
    }
    return makers[operator]()
