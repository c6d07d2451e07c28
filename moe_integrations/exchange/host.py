"""Experts in host memory, for tokens on an accelerator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moe_backends._torch import CONVERSION
from moe_integrations._patching import Around, Stock, patch
from moe_integrations.exchange.dispatcher import Dispatched, Dispatcher


class HostDispatcher(Dispatcher):
    """Takes a rank's tokens to its CPU, and the results back. It has no peers and no handshake."""

    def __init__(self) -> None:
        self.rank, self.size = 0, 1

    def dispatch(
        self, x: Tensor, ids: Tensor, weights: Tensor, route: Any = None
    ) -> Callable[[], Dispatched]:
        return lambda: Dispatched(x.cpu(), ids.cpu(), weights.cpu(), x.device)

    def combine(self, y: Tensor, handle: torch.device) -> Callable[[], Tensor]:
        return lambda: y.to(handle)


def keep_on_host(experts: nn.Module) -> None:
    """From now on the module follows its model's casts, but not its moves."""
    vars(experts)["host_dispatcher"] = HostDispatcher()
    patch(experts, **{CONVERSION: Around(_convert_on_host)})


def where_experts_are(
    experts: nn.Module, run: Callable[..., Tensor], x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """`run(x, ids, weights)`, on the CPU if the experts are kept there."""
    if (dispatcher := vars(experts).get("host_dispatcher")) is None:
        return run(x, ids, weights)
    *arrived, handle = dispatcher.dispatch(x, ids, weights)()
    return dispatcher.combine(run(*arrived), handle)()


def _convert_on_host(_: object, stock: Stock, convert: Any, *args: Any, **kwargs: Any) -> Any:
    def on_host(tensor: Tensor) -> Tensor:
        trial = convert(tensor.new_empty(0))
        return convert(tensor) if trial.is_cpu else tensor.to(trial.dtype)

    return stock(on_host, *args, **kwargs)
