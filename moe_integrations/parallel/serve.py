"""Lets ranks evaluate or generate for different lengths of time."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from moe_backends._torch import sync_buffers
from moe_integrations._patching import patch
from moe_integrations.collectives.groups import device_of
from moe_integrations.exchange.server import Server
from moe_integrations.layer.base import ExpertLayer
from moe_integrations.parallel.fsdp import kept_gathered
from moe_integrations.parallel.tensors import sharded_layers

_active: list[Server] = []  # The server of the outermost open block.


@contextlib.contextmanager
def serve_experts(model: nn.Module) -> Iterator[Callable[[], None]]:
    """Collective. Inside, each rank makes any number of forward calls, without gradients.

    A rank that leaves early keeps running its experts for the others until all have left. Before
    any other collective inside, call the function that this yields: it serves until every rank
    has called it. Under FSDP2 the weights stay gathered throughout.
    """
    sharded = sharded_layers(model)
    if len({placement for _, placement in sharded} | {s.placement for s in _active}) > 1:
        raise ValueError("The layers to serve have different layouts; serve one after the other")
    layers: list[tuple[ExpertLayer, Any]] = [(layer, layer.exchange) for layer, _ in sharded]
    new = [(layer, exchange) for layer, exchange in layers if not exchange.handshake.serving]
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        if _active and not new:
            yield _active[0].wait_for_all
            return
        if _active:  # Another model joins the block that is open: they share its process group.
            _active[0].wait_for_all(len(new))
        elif new:
            device = next((p.device for p in new[0][0].parameters()), device_of(None))
            _active.append(Server(sharded[0][1], device))
            stack.callback(_active.clear)
        stack.enter_context(_without_dense_collectives(model))
        if not new:
            yield lambda: None
            return
        server = _active[0]
        for layer, exchange in new:
            stack.enter_context(patch(exchange, handshake=server, layer=len(server.layers)))
            server.layers.append(functools.partial(exchange.serve, layer))
        try:
            yield server.wait_for_all
        except Exception:
            server.fail()
            raise
        server.wait_for_all()


@contextlib.contextmanager
def _without_dense_collectives(model: nn.Module) -> Iterator[None]:
    """DDP broadcasts buffers in a forward pass, and FSDP2 gathers weights. Both stop meanwhile."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, DistributedDataParallel):
                if module.will_sync_module_buffers():
                    sync_buffers(module)
                stack.enter_context(patch(module, require_forward_param_sync=False))
        stack.enter_context(kept_gathered(model))
        yield
