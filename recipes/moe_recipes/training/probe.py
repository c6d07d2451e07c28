"""Reads the routing of a model's layers: our `MoE`, or the experts of a transformers model."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_integrations import MoE, record_routing, routing_stats
from moe_integrations.layer.base import ShardableLayer, layers_in


class Probe:
    """For layers that route themselves, and keep their own statistics."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.layers = model, layers_in(model, ShardableLayer)

    def last_batch(self) -> tuple[np.ndarray, int]:
        """Collective. All ranks' assignments [layers, experts], and how many were dropped."""
        if not (stats := routing_stats(self.model).values()):
            return np.zeros((0, 0), np.int64), 0
        counts = torch.stack([layer["counts"] for layer in stats])
        return counts.cpu().numpy(), int(sum(layer["drops"] for layer in stats))

    def recording(self) -> contextlib.AbstractContextManager[dict[str, list[Tensor]]]:
        """Collects this rank's ids [T, k], one entry a call, by layer name."""
        return record_routing(self.model)


class _IdsProbe(Probe):
    """For layers that are called with the ids of the model's own routers, which drop nothing."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._last: dict[str, Tensor] = {}
        self._on_call(self._last.__setitem__)

    def _on_call(self, take: Callable[[str, Tensor], None]) -> contextlib.ExitStack:
        def hook(name: str, layer: ShardableLayer, arguments: Any) -> None:
            take(name, arguments[1][: 0 if layer.idle else None])

        hooks = contextlib.ExitStack()
        for name, layer in self.layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(functools.partial(hook, name)))
        return hooks

    def last_batch(self) -> tuple[np.ndarray, int]:
        experts = max(layer.num_experts for layer in self.layers.values())
        counts = torch.zeros(len(self.layers), experts + 1).to(next(iter(self._last.values())))
        for row, name in zip(counts, self.layers, strict=True):
            if (ids := self._last.pop(name, None)) is not None:
                row += (ids.flatten() + 1).bincount(minlength=experts + 1)  # -1 is no expert.
        dist.all_reduce(counts)
        return counts[:, 1:].cpu().numpy(), 0

    @contextlib.contextmanager
    def recording(self) -> Iterator[dict[str, list[Tensor]]]:
        recorded: dict[str, list[Tensor]] = {name: [] for name in self.layers}
        with self._on_call(lambda name, ids: recorded[name].append(ids)):
            yield recorded


def probe_for(model: nn.Module) -> Probe:
    """The model's experts are sharded already."""
    foreign = layers_in(model, ShardableLayer) and not layers_in(model, MoE)
    return _IdsProbe(model) if foreign else Probe(model)
