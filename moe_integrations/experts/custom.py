"""Runs experts on rows that are sorted by slot: a user's own, or ours on weighted input."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from moe_backends import Plan
from moe_integrations.collectives.dtensors import is_dtensor
from moe_integrations.collectives.slices import Slices
from moe_integrations.experts.lora import Updates
from moe_integrations.experts.mlp import MLP, plan_of_rows
from moe_integrations.ops.tokens import combine, gather, without_spare_rows


def run_on_rows(
    experts: nn.Module | list[nn.Module],
    x: Tensor,
    plan: Plan,
    weights: Tensor,
    slices: Slices | None,
    weigh_input: bool,
    backend: str,
    updates: Updates | None = None,
) -> Tensor:
    """x [T, D], weights [T, k] -> [T, D_out]. A list has a module for each slot."""
    if not isinstance(experts, MLP):
        plan = without_spare_rows(plan)
    rows = gather(x, plan, backend)
    if weigh_input:
        rows = (rows * weights.flatten()[plan.order, None]).to(x.dtype)
    if isinstance(experts, MLP):
        rows = experts(rows, plan_of_rows(rows, plan.offsets), None, slices, updates)
    elif isinstance(experts, list):
        parts = zip(experts, rows.split(plan.offsets.diff().tolist()), strict=True)
        rows = torch.cat([_connected(expert, part, expert(part)) for expert, part in parts])
    else:
        rows = _connected(experts, rows, experts(rows, plan.offsets.diff()))
    return combine(rows, plan, None if weigh_input else weights, backend=backend)


def _connected(module: nn.Module, rows: Tensor, output: Tensor) -> Tensor:
    """Keeps `output` in the graph of all its inputs, even if `module` took a short cut on no rows.

    Otherwise a gradient would be None, and this rank would miss a collective in backward.
    """
    if torch.compiler.is_compiling():
        return output
    if output.ndim != 2 or len(output) != len(rows):
        raise ValueError(
            f"experts returned shape {list(output.shape)}; it must be [{len(rows)}, width]"
        )
    # A unit of FSDP2 has put its shards back by now, and has had `connect_inside_unit`.
    return _in_graph_of(output, rows, () if hasattr(module, "unshard") else module.parameters())


def connect_inside_unit(module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """A forward hook that does as `_connected` while FSDP2 has the parameters gathered."""
    if torch.compiler.is_compiling():
        return output
    return _in_graph_of(output, arguments[0], module.parameters())


def _in_graph_of(output: Tensor, rows: Tensor, parameters: Iterable[Tensor]) -> Tensor:
    if len(rows) > 0:
        return output
    inputs = (rows, *(p for p in parameters if not is_dtensor(p)))
    return output + sum(t.flatten()[:0].sum().to(output.dtype) for t in inputs)
