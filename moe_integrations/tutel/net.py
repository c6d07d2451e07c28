"""The names of `tutel.net`. All but the first two functions are collectives.

Those that start with `simple_` or `batch_` are not differentiable.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp
from torch.nn import functional as F

from moe_integrations._toolkit import ranks as toolkit
from moe_integrations._toolkit.ranks import mirrored, rank_in, size_of
from moe_integrations.tutel.system import create_groups_from_world, create_standalone_group

__all__ = [
    "TutelDistributedOptimizer",
    "all_gather",
    "all_to_all",
    "all_to_all_single",
    "allreduce_backward",
    "allreduce_forward",
    "barrier",
    "batch_all_gather_v",
    "batch_all_to_all_v",
    "create_groups_from_world",
    "create_standalone_group",
    "get_world_rank",
    "get_world_size",
    "reduce_scatter",
    "simple_all_gather",
    "simple_all_reduce",
    "simple_all_to_all",
    "simple_broadcast",
    "simple_reduce_scatter",
    "simple_split",
    "spatial_split",
    "zero_gather",
    "zero_scatter",
]

TUTEL_GROUPING_CACHE: dict[Any, Any] = {}  # For programs that make Tutel's groups themselves.
Group = ProcessGroup | None
Collective = Callable[..., Tensor]


def get_world_size(group: Group = None) -> int:
    return size_of(group)


def get_world_rank(group: Group = None) -> int:
    return rank_in(group)


def barrier(group: Group = None) -> None:
    if size_of(group) > 1:
        dist.barrier(group)


def _parts(tensor: Tensor, dim: int, group: Group) -> Tensor:
    """[..., n, ...] -> [ranks, ..., n / ranks, ...]"""
    size, dim = size_of(group), dim % tensor.ndim
    if tensor.shape[dim] % size:
        raise ValueError(
            f"input has {tensor.shape[dim]} in dimension {dim}; {size} ranks must divide it"
        )
    return tensor.unflatten(dim, (size, tensor.shape[dim] // size)).movedim(dim, 0)


def _joined(parts: Tensor, dim: int) -> Tensor:
    """The inverse of `_parts`."""
    dim %= parts.ndim - 1
    return parts.movedim(0, dim).flatten(dim, dim + 1).contiguous()


def _ragged(tensor: Tensor, send: Sequence[int], receive: Sequence[int], group: Group) -> Tensor:
    return toolkit.all_to_all(tensor, send, receive, group) if size_of(group) > 1 else tensor


def simple_all_reduce(
    input: Tensor, group: Group = None, op: Any = ReduceOp.SUM, inplace: bool = False
) -> Tensor:
    if size_of(group) == 1:
        return input
    result = input.detach().contiguous() if inplace else input.detach().clone().contiguous()
    dist.all_reduce(result, op, group)
    if inplace:
        input.detach().copy_(result)
    return input if inplace else result


def simple_broadcast(input: Tensor, src: int = 0, group: Group = None) -> Tensor:
    """In place, from the global rank `src`."""
    if size_of(group) > 1:
        dist.broadcast(input, src, group)
    return input


def simple_all_to_all(input: Tensor, group: Group = None, background: bool = False) -> Any:
    """Swaps equal parts of the first dimension. With `background`: (output, wait)."""
    counts = [_parts(input, 0, group).shape[1]] * size_of(group)
    if not background or len(counts) == 1:
        output = _ragged(input, counts, counts, group)
        return (output, lambda: None) if background else output
    output, work = toolkit.start_all_to_all(input, counts, counts, group)
    return output, work.wait


def simple_split(input: Tensor, group: Group = None) -> Tensor:
    return _parts(input, 0, group)[rank_in(group)].contiguous()


def simple_reduce_scatter(input: Tensor, group: Group = None, op: Any = ReduceOp.SUM) -> Tensor:
    if op != ReduceOp.SUM:
        return simple_split(simple_all_reduce(input, group, op), group)
    return _parts(simple_all_to_all(input, group), 0, group).sum(0, dtype=input.dtype)


def simple_all_gather(input: Tensor, group: Group = None) -> Tensor:
    copies = torch.atleast_1d(input)[None].expand(size_of(group), *torch.atleast_1d(input).shape)
    return _joined(simple_all_to_all(copies, group), 0)


def all_to_all(
    input: Tensor,
    input_dim: int,
    output_dim: int,
    group: Group = None,
    background: bool = False,
    use_2dh: bool = False,  # Dense parts gain nothing from two levels, and the result is the same.
) -> Any:
    """Cuts `output_dim` among the ranks, and joins what arrives along `input_dim`.

    With `background` it returns a function that waits for the result.
    """
    if input_dim == output_dim or size_of(group) == 1:
        return (lambda: input) if background else input
    ones = [1] * size_of(group)
    wait = toolkit.send_rows([_parts(input, output_dim, group)], toolkit.Route(ones, ones), group)

    def result() -> Tensor:
        return _joined(wait()[0], input_dim)

    return result if background else result()


def _along(dim: int, tensor: Tensor, there: Collective, back: Collective, group: Group) -> Tensor:
    moved = mirrored(tensor.transpose(0, dim), lambda t: there(t, group), lambda t: back(t, group))
    return moved.transpose(0, dim)


def all_to_all_single(input: Tensor, group: Group = None) -> Tensor:
    return _along(0, input, simple_all_to_all, simple_all_to_all, group)


def all_gather(input: Tensor, dim: int, fused: bool = False, group: Group = None) -> Tensor:
    """The gradient is this rank's part or, if `fused`, that part summed over the ranks."""
    back = simple_reduce_scatter if fused else simple_split
    return _along(dim, input, simple_all_gather, back, group)


def reduce_scatter(input: Tensor, dim: int, group: Group = None) -> Tensor:
    return _along(dim, input, simple_reduce_scatter, simple_all_gather, group)


def spatial_split(input: Tensor, dim: int, group: Group = None) -> Tensor:
    return _along(dim, input, simple_split, simple_all_gather, group)


def allreduce_forward(input: Tensor, op: Any = ReduceOp.SUM, group: Group = None) -> Tensor:
    return mirrored(input, lambda t: simple_all_reduce(t, group, op), torch.clone)


def allreduce_backward(input: Tensor, op: Any = ReduceOp.SUM, group: Group = None) -> Tensor:
    return mirrored(input, torch.clone, lambda t: simple_all_reduce(t, group, op))


def zero_gather(
    input: Tensor, full_shape: Sequence[int] | None = None, group: Group = None
) -> Tensor:
    """Joins the parts that `zero_scatter` made."""
    whole = all_gather(input, 0, True, group)
    return whole.flatten()[: math.prod(full_shape)].view(*full_shape) if full_shape else whole


def zero_scatter(
    input: Tensor, scatter_fn: Callable[..., Tensor], group: Group = None
) -> tuple[Tensor, torch.Size]:
    """(`scatter_fn` of the flat input, padded to divide; the input's shape)"""
    padded = F.pad(input.flatten(), (0, -input.numel() % size_of(group)))
    return scatter_fn(padded, group=group), input.shape


def batch_all_to_all_v(
    datas: Sequence[Tensor], partition_sizes: Any, group: Group = None
) -> tuple[list[Tensor], Tensor]:
    """Sends `partition_sizes[r]` elements of each tensor to rank r: (tensors, their sizes)."""
    send = torch.as_tensor(partition_sizes, device=datas[0].device).long()
    receive = simple_all_to_all(send, group)
    counts = send.tolist(), receive.tolist()
    return [_ragged(data.flatten(), *counts, group) for data in datas], receive


def batch_all_gather_v(datas: Sequence[Tensor], group: Group = None) -> tuple[list[Tensor], Tensor]:
    """Joins each flat tensor of all ranks: (tensors, each rank's size)."""
    size = size_of(group)
    copies = [data.flatten().repeat(size) for data in datas]
    return batch_all_to_all_v(copies, [datas[0].numel()] * size, group)


class TutelDistributedOptimizer:
    """Each rank steps its own experts, and its own part of every other parameter."""

    def __init__(self, params: Any, group: Group = None, average_shared: bool = False) -> None:
        params = list(params)
        self.expert_params = [p for p in params if hasattr(p, "_tutel_expert")]
        self.params = [p for p in params if not hasattr(p, "_tutel_expert")]
        self.group, self.average_shared = group, average_shared

    def warp_local(
        self, local_optim: Any, *args: Any, **kwargs: Any
    ) -> "TutelDistributedOptimizer":
        """Builds the optimizer of class `local_optim`. The name is spelled as Tutel spells it."""
        self.virt_params = [self._own_part(p.detach(), simple_split).clone() for p in self.params]
        self.local_optim = local_optim([*self.virt_params, *self.expert_params], *args, **kwargs)
        return self

    def zero_grad(self) -> None:
        for parameter in (*self.params, *self.expert_params):
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        divisor = size_of(self.group) if self.average_shared else 1
        for whole, part in zip(self.params, self.virt_params, strict=True):
            part.copy_(self._own_part(whole, simple_split))  # It may have been loaded since.
            grad = None if whole.grad is None else whole.grad / divisor
            part.grad = None if grad is None else self._own_part(grad, simple_reduce_scatter)
        self.local_optim.step()
        for whole, part in zip(self.params, self.virt_params, strict=True):
            whole.copy_(simple_all_gather(part, self.group)[: whole.numel()].view_as(whole))

    def _own_part(self, tensor: Tensor, scatter: Callable[..., Tensor]) -> Tensor:
        return zero_scatter(tensor, scatter, self.group)[0]
