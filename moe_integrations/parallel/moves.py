"""Moves a layer's experts between ranks, with every tensor that has a row for each of them."""

import gc
from collections.abc import Iterable, Mapping, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from moe_integrations.collectives.all_to_all import all_to_all
from moe_integrations.collectives.dtensors import distributed_like, is_dtensor, local, whole
from moe_integrations.collectives.groups import device_of
from moe_integrations.experts.expert_map import ExpertMap
from moe_integrations.layer.base import ExpertLayer
from moe_integrations.parallel.guards import stepped_optimizers
from moe_integrations.parallel.state import parameters_of

Copies = Mapping[Tensor, Sequence[Tensor]]  # A trainer's own copies of parameters, such as in fp32.


def tensors_to_move(
    name: str, layer: ExpertLayer, optimizers: Sequence[Optimizer], copies: Copies
) -> dict[str, Tensor]:
    """The layer's weights and buffers, with their copies, gradients and optimizer state."""
    if isinstance(layer.experts, nn.ModuleList):
        raise ValueError(
            f"The experts of {name!r} are an nn.ModuleList, whose modules cannot change ranks; "
            "give MoE one module whose parameters lead with the expert dimension"
        )
    found: dict[str, Any] = {}
    for key, own in layer.expert_tensors().items():
        if key not in layer.specs and isinstance(own, nn.Parameter):
            raise ValueError(f"experts.{key} of {name!r} was added after sharding; it cannot move")
        for number, tensor in enumerate([own, *copies.get(own, ())]) if key in layer.specs else ():
            what = f"{name}.experts.{key}{' (a copy)' * number}"
            found |= {what: tensor, f"the gradient of {what}": tensor.grad}
            for index, optimizer in enumerate(optimizers):
                for entry, value in optimizer.state.get(tensor, {}).items():
                    if isinstance(value, Tensor) and value.shape == tensor.shape:
                        found[f"{entry!r} of {what} in optimizer {index}"] = value
                    elif not (isinstance(value, Number | None) or getattr(value, "ndim", 1) == 0):
                        raise ValueError(
                            f"{type(optimizer).__name__}'s {entry!r} does not have the shape of "
                            f"{what}; only an element-wise optimizer's state can move"
                        )
    return {what: found[what] for what in sorted(found) if found[what] is not None}


def live_optimizers() -> list[Optimizer]:
    """All of this process. One whose state was only loaded has passed none of our hooks."""
    found = (thing for thing in gc.get_objects() if issubclass(type(thing), Optimizer))
    every = dict.fromkeys([*found, *stepped_optimizers])  # `gc.freeze` hides objects.
    return [optimizer for optimizer in every if "state" in vars(optimizer)]


def refuse_state_left_behind(moving: Iterable[Tensor]) -> None:
    """Raises if an optimizer has state for one of these tensors that is not among them."""
    ids = set(map(id, moving))

    def left_out() -> list[str]:
        return [
            type(optimizer).__name__
            for optimizer in live_optimizers()
            for parameter in parameters_of(optimizer)
            if id(parameter) in ids
            for value in optimizer.state.get(parameter, {}).values()
            if isinstance(value, Tensor) and value.ndim and id(value) not in ids
        ]

    if left_out():
        gc.collect()  # It may be garbage.
        if names := left_out():
            raise ValueError(
                f"An optimizer, {names[0]}, has state for these experts, and would go on to train "
                "the wrong ones; give it in optimizers, or delete it"
            )


@torch.no_grad()
def move(layer: ExpertLayer, tensors: Iterable[Tensor], expert_map: ExpertMap) -> int:
    """Collective. Makes the layer follow `expert_map`, a tensor at a time, in place.

    Returns the bytes that this rank has sent.
    """
    assert layer.placement is not None
    group, (experts, owner, _, piece, slices) = layer.placement.group("exchange"), layer.shard
    before, after = layer.expert_map.owners, expert_map.owners
    new = expert_map.table[owner]
    changing = [slot for slot, expert in enumerate(experts) if new[slot] != expert]
    # Each as (the other rank, the expert, its slot here), in the order of the all-to-all.
    leaving = sorted((after[experts[s]] * slices + piece, experts[s], s) for s in changing)
    arriving = sorted((before[new[s]] * slices + piece, new[s], s) for s in changing)
    send = [sum(peer == rank for peer, *_ in leaving) for rank in range(group.size())]
    receive = [sum(peer == rank for peer, *_ in arriving) for rank in range(group.size())]
    sent = 0
    # Two objects may share their memory, as a "copy" in fp32 does if the original is fp32 too.
    once = {local(t).data_ptr() if local(t).numel() else id(t): t for t in tensors}
    for tensor in once.values():
        rows = whole(tensor)  # FSDP2 may have cut the slots apart.
        out = rows[[slot for *_, slot in leaving]].to(device_of(group, rows.device.type))
        as_bytes = out.reshape(len(out), rows[0].numel()).view(torch.uint8)
        received = all_to_all(as_bytes, send, receive, group).view(rows.dtype)
        rows[[slot for *_, slot in arriving]] = received.view(out.shape).to(rows.device)
        if is_dtensor(tensor):
            tensor.detach().copy_(distributed_like(tensor, rows))
        sent += out.nbytes
    layer.follow(expert_map)
    return sent
