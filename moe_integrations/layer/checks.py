"""The layer's checks of its routers and experts."""

import inspect
import warnings
from typing import Any

import torch
from torch import nn

from moe_integrations._checks import check_int
from moe_integrations.routing import ExpertChoice, Router, Routing
from moe_integrations.routing.balance import Balance


def check_routers(
    routers: list[nn.Module], model_dim: int, num_experts: int, top_k: int, balance: Balance
) -> None:
    if not routers:
        raise ValueError("router is an empty list; it must hold at least one router")
    for router in routers:
        if not isinstance(router, Router):
            continue
        if (router.model_dim, router.num_experts) != (model_dim, num_experts):
            raise ValueError(
                f"router is for model_dim {router.model_dim} and {router.num_experts} experts; "
                f"it must be for {model_dim} and {num_experts}"
            )
        check_int("top_k", top_k, 1, router.reach)
        if balance.loss == "gshard" and isinstance(router.choice, ExpertChoice):
            raise ValueError("balance_loss is 'gshard', but ExpertChoice has no first choices")
        if balance.loss == "load_importance" and not router.noise:
            raise ValueError("balance_loss is 'load_importance'; it needs a router with noise > 0")


def check_custom_experts(experts: nn.Module, num_experts: int, unused: dict[str, Any]) -> None:
    """`unused` holds the options that only built-in experts would take."""
    if not isinstance(experts, nn.Module):
        raise TypeError(f"experts is a {type(experts).__name__}; it must be an nn.Module")
    for name, value in unused.items():
        if value and (name, value) != ("activation", "swiglu"):
            raise ValueError(f"{name} is {value!r}; with your own experts it has no use")
    if isinstance(experts, nn.ModuleList) and len(experts) != num_experts:
        raise ValueError(f"experts has {len(experts)} modules; it must have {num_experts}")


def check_takes_ids(router: nn.Module) -> None:
    if not isinstance(router, Router) and "ids" not in inspect.signature(router.forward).parameters:
        raise ValueError(
            "routing holds ids, but the router has no `ids` argument to weigh them; "
            "give a whole Routing"
        )


def is_built_in(router: nn.Module) -> bool:
    """Whether its ids are in range by construction."""
    return isinstance(router, Router) and all(
        type(part).__module__.startswith("moe_integrations.") for part in (router, router.choice)
    )


def warn_of_missing_losses(routing: Routing, balance_weight: float, z_weight: float) -> None:
    for field, name, weight in (("probs", "balance", balance_weight), ("logits", "z", z_weight)):
        if weight and getattr(routing, field) is None:
            message = (
                f"The routing gives no {field}, so there is no {name} loss. Set {name}_weight=0."
            )
            warnings.warn(message, stacklevel=2)


def warn_of_transform(aux_weight: float, training: bool) -> None:
    if aux_weight and training and torch.is_grad_enabled():
        warnings.warn(
            "Under torch.func or in forward mode, an MoE layer has no auxiliary loss. Set "
            "balance_weight and z_weight to 0, or call it in evaluation mode.",
            stacklevel=2,
        )
