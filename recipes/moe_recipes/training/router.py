"""The layer that the `router` config group describes."""

import dataclasses
from typing import Any

from moe_integrations import MoE
from moe_integrations.routing import CosineRouter, Router
from moe_recipes.training.config import RouterConfig

_FOR_THE_ROUTER = ("scores", "normalize", "noise", "bias_rate")


def build_moe(
    dim: int,
    hidden_dim: int,
    num_experts: int,
    top_k: int,
    router: RouterConfig,
    backend: str,
    **options: Any,
) -> MoE:
    """`options` are more of `MoE`'s."""
    options |= dataclasses.asdict(router)
    rule = {name: options.pop(name) for name in _FOR_THE_ROUTER}
    if cosine_dim := options.pop("cosine_dim"):
        options["router"] = CosineRouter(dim, num_experts, projection_dim=cosine_dim, **rule)
    else:
        options["router"] = Router(dim, num_experts, **rule)
    return MoE(dim, hidden_dim, num_experts, top_k, backend=backend, **options)
