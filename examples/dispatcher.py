"""A dispatcher of your own, on torch's all-to-all.

torchrun --nproc-per-node 2 examples/dispatcher.py
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moe_integrations import MoE, add_aux_loss, init_distributed, parallelize
from moe_integrations.exchange import Dispatched, Dispatcher, Route


class AllToAll(torch.autograd.Function):
    """Sends `send[r]` rows to rank r. Their gradients come back the same way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, send: list[int], receive: list[int], group: Any) -> Tensor:
        ctx.back = receive, send, group
        received = rows.new_empty(sum(receive), rows.shape[1])
        dist.all_to_all_single(received, rows.contiguous(), receive, send, group)
        return received.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return AllToAll.apply(grad, *ctx.back), None, None, None


class PlainDispatcher(Dispatcher):
    """It waits for each all-to-all at once, so nothing overlaps."""

    def dispatch(
        self, x: Tensor, ids: Tensor, weights: Tensor, route: Route
    ) -> Callable[[], Dispatched]:
        x, ids, weights = (
            AllToAll.apply(rows[route.token_of_row], route.send, route.receive, self.group)
            for rows in (x, ids, weights)
        )
        own = (ids % self.slots).where(ids // self.slots == self.rank, -1)
        return lambda: Dispatched(x, own, weights, handle=route)

    def combine(self, y: Tensor, handle: Route) -> Callable[[], Tensor]:
        rows = AllToAll.apply(y, handle.receive, handle.send, self.group)
        zeros = rows.new_zeros(handle.plan.tokens, rows.shape[1])
        return lambda: zeros.index_add(0, handle.token_of_row, rows)


if __name__ == "__main__":
    world = init_distributed()
    model = parallelize(MoE(16, 32, 8, device=world.device), dispatcher=PlainDispatcher)
    loss = add_aux_loss(model, model(torch.randn(5, 16, device=world.device)).square().mean())
    loss.backward()
    print(f"rank {world.rank}: loss {loss.item():.4f}")
