"""Reading what the routers did, and balancing them by step. Nothing here is a collective."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from moe_backends._torch import in_backward
from moe_integrations.layer.base import layers_in
from moe_integrations.layer.moe import MoE
from moe_integrations.routing.balance import Sums, z_loss
from moe_integrations.routing.record import Routing


def routing_stats(model: nn.Module) -> dict[str, dict[str, Any]]:
    """Detached statistics of each layer's last call, by layer name.

    They cover all ranks if the call was made with gradients, and this rank otherwise:
    `tokens`, `counts [E]` before drops, `drops`, the mean `entropy` of a token's probabilities,
    and the unweighted `losses`: "balance", and "z" if it has a weight.
    """
    stats = {}
    for name, layer in layers_in(model, MoE).items():
        if (last := layer.last_call) is None:
            continue
        sums = Sums.unpack(last.sums.packed())
        balance = layer.balance.of_sums(sums, last.earlier_load)
        stats[name] = {
            "tokens": sums.tokens.round().long(),
            "counts": sums.counts.round().long(),
            "drops": sums.drops.round().long(),
            "entropy": sums.entropy / sums.tokens.clamp(min=1),
            "losses": {"balance": balance} | ({"z": z_loss(sums)} if layer.z_weight else {}),
        }
    return stats


def last_aux_loss(model: nn.Module) -> Tensor | None:
    """The detached sum of the weighted auxiliary losses of each layer's last call, for a log."""
    layers, total = layers_in(model, MoE), None
    for name, stats in routing_stats(model).items():
        layer, losses = layers[name], stats["losses"]
        own = layer.balance_weight * losses["balance"] + layer.z_weight * losses.get("z", 0)
        total = own if total is None else total + own
    return total


@contextlib.contextmanager
def record_routing(model: nn.Module) -> Iterator[dict[str, list[Tensor]]]:
    """Collects each layer's ids [T, k], one entry a call, by layer name, for `routing=`."""

    def record(calls: list[Tensor], _: nn.Module, __: object, routing: Routing) -> None:
        if not in_backward():
            calls.append(routing.ids.reshape(-1, routing.ids.shape[-1]))

    recorded: dict[str, list[Tensor]] = {}
    with contextlib.ExitStack() as hooks:
        hooks.enter_context(torch.compiler.set_stance("force_eager"))  # A graph runs no new hook.
        for name, layer in layers_in(model, MoE).items():
            hook = functools.partial(record, recorded.setdefault(name, []))
            for router in layer.routers():
                hooks.enter_context(router.register_forward_hook(hook))
        yield recorded


def end_balance_step(model: nn.Module) -> None:
    """Ends an optimizer step: moves each selection bias, and restarts the step's counts."""
    for layer in layers_in(model, MoE).values():
        for index, sums in layer.step_counts.end_step().items() if layer.step_counts else ():
            if update_bias := getattr(layer.routers()[index], "update_bias", None):
                update_bias(Sums.unpack(sums).counts.round().long())


def balance_on_step(model: nn.Module, optimizer: torch.optim.Optimizer) -> RemovableHandle:
    """Calls `end_balance_step(model)` after each step of `optimizer`."""
    return optimizer.register_step_post_hook(lambda *_: end_balance_step(model))
