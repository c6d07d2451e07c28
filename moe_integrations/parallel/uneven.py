"""Training when ranks have batches of different sizes, or different numbers of them."""

import contextlib
import copy
import dataclasses
import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ProcessGroup

from moe_backends.records import widest_dtype
from moe_integrations._patching import patch
from moe_integrations.collectives.groups import device_of, rank_in, size_of
from moe_integrations.layer.base import ExpertLayer, ShardableLayer, layers_in
from moe_integrations.parallel.tensors import held_experts, sharded_layers

Batch = TypeVar("Batch")


def rows_in(batch: Any) -> int:
    """The length of the batch's first tensor or array, or else of its list of strings."""
    if leaves := sorted(_leaves(batch), key=lambda leaf: isinstance(leaf, list | tuple)):
        return len(leaves[0])
    raise ValueError(
        f"The batch, a {type(batch).__name__}, holds no tensor to count; give a function as count="
    )


def _leaves(value: Any) -> Iterator[Any]:
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        value = [*value.values(), None]  # Its values are not a list of strings.
    if not isinstance(value, list | tuple):
        yield from [value] if getattr(value, "ndim", 0) else []
    elif value and all(isinstance(item, str) for item in value):
        yield value
    else:
        for item in value:
            yield from _leaves(item)


class EvenBatches(Generic[Batch]):
    """Wraps a rank's loader so that all ranks take the same number of steps.

    Iterating is a collective. It yields (batch, weight): multiply the batch's mean loss by the
    weight, before `add_aux_loss`, and the gradients are those of one process on the joined batches.
    A rank that has run dry gets a filler batch with weight 0, in which `model` routes no token.

    Args:
        count: what a batch's loss is the mean over, by default its rows; for example its tokens.
    """

    def __init__(
        self, loader: Iterable[Batch], model: nn.Module, count: Callable[[Batch], Any] = rows_in
    ) -> None:
        self.loader, self.model, self.count = loader, model, count
        self.is_filler = False

    def __iter__(self) -> Iterator[tuple[Batch, float]]:
        for batch, weight, is_filler in in_step(self.loader, self.count, group_of(self.model)):
            self.is_filler = is_filler
            with filler_step(self.model) if is_filler else contextlib.nullcontext():
                yield batch, weight
        self.is_filler = False


def group_of(model: nn.Module) -> ProcessGroup | None:
    """All the ranks that run `model`."""
    return next((placement.group("all") for _, placement in sharded_layers(model)), None)


def in_step(
    loader: Iterable[Batch], count: Callable[[Batch], Any], group: ProcessGroup | None
) -> Iterator[tuple[Batch, float, bool]]:
    """Collective. Yields (batch, weight, is it a filler) until no rank has a batch left."""
    batches, size, device, nothing = iter(loader), size_of(group), device_of(group), object()
    spare: Any = nothing  # A copy of the first batch, since user code may change one in place.
    while True:
        fresh: Any = next(batches, nothing)
        dry = fresh is nothing
        own = 0.0 if dry else float(count(fresh))
        if spare is nothing and not dry and size > 1:
            spare = copy.deepcopy(fresh)
        flags = [own, not dry, dry and spare is nothing]
        totals = torch.tensor(flags, dtype=widest_dtype(device), device=device)
        if size > 1:
            dist.all_reduce(totals, group=group)
        total, ranks_with_a_batch, ranks_to_lend_to = totals.tolist()
        if not ranks_with_a_batch:
            return
        if ranks_to_lend_to:
            lent = lend(None if spare is nothing else [spare], group)
            spare = lent if spare is nothing else spare
        yield copy.deepcopy(spare) if dry else fresh, size * own / total if total else 0.0, dry


def lend(batch: list[Any] | None, group: ProcessGroup | None) -> Any:
    """Collective. The batch of the last rank that has one, which it gives in a list."""
    lender = torch.tensor(-1 if batch is None else rank_in(group), device=device_of(group))
    dist.all_reduce(lender, dist.ReduceOp.MAX, group)
    box: list[Any] = [None]
    if batch is not None and int(lender) == rank_in(group):
        torch.save(batch[0], buffer := io.BytesIO())
        box = [buffer.getvalue()]
    dist.broadcast_object_list(box, group=group, group_src=int(lender))

    def here(storage: Any, location: str) -> Any:
        """A tensor on the lender's accelerator goes to this rank's."""
        kind = location.split(":")[0]
        return storage if kind == "cpu" else storage.to(device=torch.device(kind))

    return torch.load(io.BytesIO(box[0]), here, weights_only=False)  # A rank made it.


@contextlib.contextmanager
def filler_step(model: nn.Module) -> Iterator[None]:
    """Inside, the MoE layers route no token, dense gradients are zero, and buffers do not last."""
    layers = layers_in(model, ShardableLayer).values()
    serving = {*held_experts(model), *(id(p) for lay in layers for p in lay.common_parameters())}
    of_layers = {id(b) for layer in layers_in(model, ExpertLayer).values() for b in layer.buffers()}
    buffers = {name: b.clone() for name, b in model.named_buffers() if id(b) not in of_layers}
    with contextlib.ExitStack() as stack:
        for parameter in model.parameters():
            if parameter.requires_grad and id(parameter) not in serving:
                # A weight of 0 is not enough: 0 · inf is NaN.
                stack.enter_context(parameter.register_hook(torch.zeros_like))
        stack.enter_context(patch(*layers, idle=True))
        try:
            yield
        finally:
            for name, before in buffers.items():
                if (buffer := model.get_buffer(name)).shape == before.shape:
                    buffer.detach().copy_(before)
