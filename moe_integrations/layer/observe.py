"""Reading what the routers did, and balancing them by step. Nothing here is a collective."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from moe_backends._torch import in_backward
from moe_integrations.layer.base import layers_in, unwrapped
from moe_integrations.layer.moe import MoE
from moe_integrations.layer.replay import Replay
from moe_integrations.routing.balance import Sums, z_loss
from moe_integrations.routing.record import Routing

# Each is given a model and one of its modules, with its name, and knows another library's layers.
OBSERVERS: list[Callable[[nn.Module, str, nn.Module], "RoutedLayer | None"]] = []


class RoutedLayer(Protocol):
    """A layer's routing, as these functions see it, whoever's router makes it."""

    num_experts: int

    @property
    def top_k(self) -> int: ...

    def stats(self) -> dict[str, Any] | None:
        """Its entry in `routing_stats`, if it has been called."""

    def recording(self, take: Callable[[Tensor], None]) -> AbstractContextManager[Any]:
        """Inside, each call gives its ids [T, k] to `take`."""

    def replaying(self, next_ids: Callable[[], Tensor]) -> AbstractContextManager[Any]:
        """Inside, each call takes `next_ids()` in place of its router's choice."""


class _RoutedMoE:
    def __init__(self, layer: MoE) -> None:
        self.layer, self.num_experts, self.top_k = layer, layer.num_experts, layer.top_k

    def stats(self) -> dict[str, Any] | None:
        if (last := self.layer.last_call) is None:
            return None
        sums = Sums.unpack(last.sums.packed())
        balance = self.layer.balance.of_sums(sums, last.earlier_load)
        return {
            "tokens": sums.tokens.round().long(),
            "counts": sums.counts.round().long(),
            "drops": sums.drops.round().long(),
            "entropy": sums.entropy / sums.tokens.clamp(min=1),
            "losses": {"balance": balance} | ({"z": z_loss(sums)} if self.layer.z_weight else {}),
        }

    @contextlib.contextmanager
    def recording(self, take: Callable[[Tensor], None]) -> Iterator[None]:
        def hook(_: nn.Module, __: object, routing: Routing) -> None:
            take(routing.ids.reshape(-1, routing.ids.shape[-1]))

        with contextlib.ExitStack() as hooks:
            for router in self.layer.routers():
                hooks.enter_context(router.register_forward_hook(hook))
            yield

    def replaying(self, next_ids: Callable[[], Tensor]) -> AbstractContextManager[Any]:
        def hook(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            if kwargs.get("routing") is not None:
                raise ValueError("routing is given, but so is replay; leave one out")
            return args, kwargs | {"routing": next_ids()}

        return self.layer.register_forward_pre_hook(hook, with_kwargs=True)


def routed_layers(model: nn.Module) -> dict[str, RoutedLayer]:
    """Each `MoE`, and the layers of other libraries whose adapter has been imported."""
    found: dict[str, RoutedLayer] = {}
    for name, module in layers_in(model, nn.Module).items():
        if isinstance(module, MoE):
            found[name] = _RoutedMoE(module)
        elif not OBSERVERS and _is_transformers_experts(type(module)):
            warnings.warn(
                "To see a transformers model's routing, import moe_integrations.huggingface.",
                stacklevel=3,
            )
        for observe in OBSERVERS:
            if (layer := observe(unwrapped(model), name, module)) is not None:
                found[name] = layer
    return found


def _is_transformers_experts(kind: type) -> bool:
    return kind.__module__.startswith("transformers.") and kind.__name__.endswith("Experts")


def routing_stats(model: nn.Module) -> dict[str, dict[str, Any]]:
    """Detached statistics of each layer's last call, by layer name.

    They cover all ranks if the call was made with gradients, and this rank otherwise:
    `tokens`, `counts [E]` before drops, `drops`, the mean `entropy` of a token's probabilities,
    and the unweighted `losses`: "balance", and "z" if it has a weight. The experts of a
    transformers model see no probabilities, so they have no `entropy` and no `losses`.
    """
    every = {name: layer.stats() for name, layer in routed_layers(model).items()}
    return {name: stats for name, stats in every.items() if stats is not None}


def last_aux_loss(model: nn.Module) -> Tensor | None:
    """The detached sum of the weighted auxiliary losses of each layer's last call, for a log."""
    total = None
    for layer in layers_in(model, MoE).values():
        if (stats := _RoutedMoE(layer).stats()) is not None:
            losses = stats["losses"]
            own = layer.balance_weight * losses["balance"] + layer.z_weight * losses.get("z", 0)
            total = own if total is None else total + own
    return total


@contextlib.contextmanager
def record_routing(
    model: nn.Module, *, replay: Mapping[str, Sequence[Tensor]] | None = None
) -> Iterator[dict[str, list[Tensor]]]:
    """Collects each layer's ids [T, k], one entry a call, by layer name.

    Args:
        replay: such a record. The layers that it names take its ids, call by call, and their
            routers weigh them afresh. Under activation checkpointing, run backward inside too.
    """

    def record(calls: list[Tensor], ids: Tensor) -> None:
        if not in_backward():
            calls.append(ids)

    layers = routed_layers(model)
    if unknown := [name for name in replay or () if name not in layers]:
        raise ValueError(f"replay names {unknown[0]!r}; the model's MoE layers are {list(layers)}")
    recorded: dict[str, list[Tensor]] = {name: [] for name in layers}
    with contextlib.ExitStack() as hooks:
        hooks.enter_context(torch.compiler.set_stance("force_eager"))  # A graph runs no new hook.
        for name, calls in (replay or {}).items():
            layer = layers[name]
            hooks.enter_context(layer.replaying(Replay(name, calls, layer.num_experts)))
        for name, layer in layers.items():
            hooks.enter_context(layer.recording(functools.partial(record, recorded[name])))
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
