"""Dispatch and combine, for a user's own layer. They check what they are given."""

from torch import Tensor

from moe_backends import Plan
from moe_backends.checks import check_signature
from moe_backends.signatures import SIGNATURES
from moe_integrations.ops import tokens


def dispatch(
    x: Tensor, ids: Tensor, num_experts: int, *, backend: str = "auto"
) -> tuple[Tensor, Tensor, Plan]:
    """x [T, D], ids [T, k] -> (rows [N, D] sorted by expert, counts [E], a plan for `combine`).

    An id of -1 gets no row. Reading N waits for the device.
    """
    check_signature(SIGNATURES["seats"], {"ids": ids, "groups": num_experts})
    ids = tokens.checked_ids(ids, num_experts, "ids")
    plan = tokens.without_spare_rows(tokens.sort(ids, num_experts, None, backend))
    return tokens.gather(x, plan, backend), plan.offsets.diff(), plan


def combine(
    rows: Tensor, plan: Plan, weights: Tensor | None = None, *, backend: str = "auto"
) -> Tensor:
    """rows [N, D] -> [T, D]: the sum of each token's rows, times weights [T, k] if given."""
    return tokens.combine(rows, tokens.checked_plan(plan), weights, backend=backend)
