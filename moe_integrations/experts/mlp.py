"""Two-layer experts, computed from whatever parameters a subclass keeps."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from moe_backends import ACTIVATIONS, MLPParameters, Plan
from moe_backends.activations import formula_of, in_torch
from moe_backends.quantized import Quantized
from moe_backends.records import parameters_as
from moe_integrations._checks import check_choice, check_number
from moe_integrations.collectives.slices import Slices
from moe_integrations.experts.lora import Updates, updated_mm
from moe_integrations.experts.quantization import codes_of, quantization_of
from moe_integrations.ops.expert_mlp import expert_mlp
from moe_integrations.ops.glu import scaled_swiglu
from moe_integrations.ops.library import needs_backward, spelt_out
from moe_integrations.ops.quantized import QuantizedParameters, quantized_mlp
from moe_integrations.ops.tokens import combine, gather, offsets_of

Activation = str | Callable[[Tensor], Tensor]
Parameters = MLPParameters | QuantizedParameters
Own = TypeVar("Own", bound=Parameters)


class MLP(nn.Module):
    """w_out · dropout(activation(w_in · x + bias_in)) + bias_out, for each expert.

    A subclass has these parameters, or overrides `tensors`.
    """

    w_in: nn.Parameter
    w_out: nn.Parameter
    bias_in: nn.Parameter | None
    bias_out: nn.Parameter | None

    def __init__(self, activation: Activation, dropout: float, backend: str) -> None:
        super().__init__()
        if not callable(activation) or isinstance(activation, type):
            check_choice("activation", activation, ACTIVATIONS)
        check_number("dropout", dropout, 0, 1)
        self.activation, self.dropout, self.backend = activation, dropout, backend

    @property
    def halves(self) -> int:
        """2 if the first product holds an activated and a linear half."""
        return 2 if isinstance(self.activation, str) and ACTIVATIONS[self.activation].gated else 1

    def tensors(self, slices: Slices | None) -> Parameters:
        """The parameters to compute with. Collective if the experts are sliced."""
        own = quantized_parameters(self, self.bias_in, self.bias_out) or MLPParameters(
            self.w_in, self.w_out, self.bias_in, self.bias_out
        )
        return own if slices is None else for_slices(own, self.halves, slices)

    def forward(
        self,
        x: Tensor,
        groups: Plan | Tensor,
        weights: Tensor | None = None,
        slices: Slices | None = None,
        updates: Updates | None = None,
    ) -> Tensor:
        """Tokens x [T, D], their plan and weights [T, k] -> [T, D_out], summed by token.

        Like custom experts, it also takes rows that are sorted already, and their counts.
        """
        plan = groups if isinstance(groups, Plan) else plan_of_rows(x, offsets_of(groups, len(x)))
        if weights is None:
            weights = x.new_ones(plan.tokens, plan.top_k)
        parameters = parameters_as(self.tensors(slices), x.dtype)
        drops_out = self.training and self.dropout > 0
        name = self.activation if isinstance(self.activation, str) and not drops_out else None
        if name is not None and not spelt_out():
            return updated_mlp(x, weights, plan, parameters, updates, name, self.backend)

        rows = unfused_rows(x, plan, parameters, self._activate, self.backend, updates)
        return combine(rows, plan, weights, backend=self.backend)

    def _activate(self, pre: Tensor) -> Tensor:
        given = self.activation
        hidden = ACTIVATIONS[given].forward(pre) if isinstance(given, str) else given(pre)
        return F.dropout(hidden, self.dropout, self.training)


def unfused_rows(
    x: Tensor,
    plan: Plan,
    parameters: Parameters,
    activate: Callable[..., Tensor],
    backend: str,
    updates: Updates | None = None,
) -> Tensor:
    """x [T, D] -> [rows, D_out], each assignment's result before weighting, for any activation."""
    (w_in, w_out, bias_in, bias_out), updates = parameters, updates or {}
    rows = gather(x, plan, backend)
    pre = updated_mm(rows, w_in, updates.get("w_in"), plan.offsets, bias_in, backend)
    hidden = activate(pre).to(x.dtype)
    return updated_mm(hidden, w_out, updates.get("w_out"), plan.offsets, bias_out, backend)


def updated_mlp(
    x: Tensor,
    weights: Tensor,
    plan: Plan,
    parameters: Parameters,
    updates: Updates | None,
    activation: str,
    backend: str,
) -> Tensor:
    """`expert_mlp` for weights in either form, with any low-rank updates of them."""
    if not updates:
        if isinstance(parameters, MLPParameters):
            return expert_mlp(x, weights, plan, parameters, activation, backend)
        if not needs_backward(x, weights, parameters.bias_in, parameters.bias_out):
            return quantized_mlp(x, weights, plan, parameters, activation, backend)
    if activation != "swiglu" or parameters.bias_out is not None:
        activate = (ACTIVATIONS.get(activation) or in_torch(formula_of(activation))).forward
        rows = unfused_rows(x, plan, parameters, activate, backend, updates)
        return combine(rows, plan, weights, backend=backend)
    # The hidden rows take the routing weights, so backward need not keep the wider output rows.
    scales = weights.flatten()[plan.order].where(plan.is_live(), 0)
    weighted = functools.partial(scaled_swiglu, scales=scales, backend=backend)
    rows = unfused_rows(x, plan, parameters, weighted, backend, updates)
    return combine(rows, plan, backend=backend)


def quantized_parameters(experts: nn.Module, *biases: Tensor | None) -> QuantizedParameters | None:
    """None if the module's weights are not quantised."""
    if (how := quantization_of(experts)) is None:
        return None
    w_in, w_out = (codes_of(experts, how, name) for name in how.names)
    return QuantizedParameters(w_in, w_out, *biases)


def plan_of_rows(rows: Tensor, offsets: Tensor) -> Plan:
    """The plan of rows that are sorted already, each a token of its own."""
    return Plan(torch.arange(rows.shape[0], device=rows.device), offsets, rows.shape[0], 1)


def for_slices(own: Own, halves: int, slices: Slices | None) -> Own:
    """What a rank computes with, from its `own` slice. Collective if `slices.whole`.

    The output bias is cut along the output, so that it counts once when the slices add up.
    """
    if slices is None:
        return own
    w_in, w_out, bias_in, bias_out = own
    output_dim = w_out.shape[1]
    width = -(-output_dim // slices.count)
    if bias_out is not None:
        bias_out = F.pad(bias_out, (0, width - bias_out.shape[1]))
    if not slices.whole:
        if bias_out is not None:
            bias_out = F.pad(bias_out, (slices.index * width, output_dim))[:, :output_dim]
        return cast(Own, own._replace(bias_out=bias_out))

    stacks = [t for w in (w_in, w_out) for t in (w[:2] if isinstance(w, Quantized) else [w])]
    gathered = iter(slices.gather([t for t in (*stacks, bias_in, bias_out) if t is not None]))

    def joined(dim: int, halves: int) -> Tensor:
        stacked = next(gathered).unflatten(dim + 1, (halves, -1))
        return stacked.movedim(0, dim + 1).flatten(dim, dim + 2)

    def whole(w: Any, dim: int, halves: int) -> Any:
        if not isinstance(w, Quantized):
            return joined(dim, halves)
        columns = w.columns * (slices.count if dim == 2 else 1)
        return w._replace(codes=joined(dim, halves), scales=joined(dim, halves), columns=columns)

    kind: Any = type(own)
    return kind(
        whole(w_in, 1, halves),
        whole(w_out, 2, 1),
        None if bias_in is None else joined(1, halves),
        None if bias_out is None else joined(1, 1)[:, :output_dim],
    )
