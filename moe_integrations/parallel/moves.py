"""Moves a layer's experts between ranks, with every tensor that has a row for each of them."""

import gc
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from moe_integrations.collectives.all_to_all import all_to_all
from moe_integrations.collectives.dtensors import distributed_like, is_dtensor, local, whole
from moe_integrations.collectives.groups import device_of
from moe_integrations.experts.expert_map import ExpertMap
from moe_integrations.layer.base import ExpertLayer, every_sharded_layer
from moe_integrations.parallel.guards import stepped_optimizers
from moe_integrations.parallel.state import parameters_of

Copies = Mapping[Tensor, Sequence[Tensor]]  # A trainer's own copies of parameters, such as in fp32.


def tensors_to_move(
    name: str, layer: ExpertLayer, optimizers: Sequence[Optimizer], copies: Copies
) -> dict[str, Tensor]:
    """The layer's weights and buffers, with their copies, gradients and optimizer state."""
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


def refuse_listed_experts(name: str, layer: ExpertLayer) -> None:
    if isinstance(layer.experts, nn.ModuleList):
        raise ValueError(
            f"The experts of {name!r} are an nn.ModuleList, whose modules cannot change ranks; "
            "give MoE one module whose parameters lead with the expert dimension"
        )


def refuse_shared_memory(
    moving: Mapping[str, list[Any]], tensors: Mapping[str, dict[str, Tensor]]
) -> None:
    """Raises if one of the `tensors` also belongs to a layer that does not move with it."""
    owners = {_memory(t): (name, what) for name in tensors for what, t in tensors[name].items()}

    def shared() -> list[str]:
        held = (
            (one, _memory(t)) for one in every_sharded_layer for t in one.expert_tensors().values()
        )
        found = ((layer, *owners[memory]) for layer, memory in held if memory in owners)
        return [what for layer, name, what in found if layer not in moving[name]]

    if names := _among_the_living(shared):
        raise ValueError(f"{names[0]} belongs to several layers, so it cannot move")


def refuse_unknown_copies(
    model: nn.Module,
    moving: Iterable[dict[str, Tensor]],
    optimizers: Sequence[Optimizer],
    copies: Copies,
) -> None:
    """Raises if an optimizer seems to train its own copy of the experts.

    For one of `optimizers`, the experts' shape is evidence enough. Others must have their values.
    """
    tensors = [tensor for own in moving for tensor in own.values()]
    stacks = [t for t in tensors if t.ndim > 2 and isinstance(t, nn.Parameter)]
    known = {id(p) for one in (model, *every_sharded_layer) for p in one.parameters()}
    known |= set(map(id, tensors))
    known |= {id(copy) for own in copies.values() for copy in own}  # Of layers that stay, too.

    def trainers() -> list[str]:
        return [
            type(optimizer).__name__
            for optimizer in live_optimizers()
            for p in parameters_of(optimizer)
            for stack in (stacks if id(p) not in known else ())
            if local(p).shape == local(stack).shape
            and (optimizer in optimizers or torch.equal(local(p).to(local(stack)), local(stack)))
        ]

    if names := _among_the_living(trainers):
        raise ValueError(
            f"{names[0]} trains a tensor that has the experts' shape, but is not in model. If it "
            "is a copy of them, it could not move with them"
        )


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

    if names := _among_the_living(left_out):
        raise ValueError(
            f"An optimizer, {names[0]}, has state for these experts, and would go on to train "
            "the wrong ones; give it in optimizers, or delete it"
        )


def _among_the_living(search: Callable[[], list[str]]) -> list[str]:
    """What a first search finds may be garbage."""
    if not search():
        return []
    gc.collect()
    return search()


def _memory(tensor: Tensor) -> int:
    """Two objects may share it, as a "copy" in fp32 does if the original is fp32 too."""
    return local(tensor).data_ptr() or id(tensor)


@torch.no_grad()
def move(layers: Sequence[ExpertLayer], tensors: Iterable[Tensor], expert_map: ExpertMap) -> int:
    """Collective. Makes layers that share a map follow `expert_map`, a tensor at a time, in place.

    Returns the bytes that this rank has sent.
    """
    layer = layers[0]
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
    for tensor in {_memory(tensor): tensor for tensor in tensors}.values():
        rows = whole(tensor)  # FSDP2 may have cut the slots apart.
        out = rows[[slot for *_, slot in leaving]].to(device_of(group, rows.device.type))
        as_bytes = out.reshape(len(out), rows[0].numel()).view(torch.uint8)
        received = all_to_all(as_bytes, send, receive, group).view(rows.dtype)
        rows[[slot for *_, slot in arriving]] = received.view(out.shape).to(rows.device)
        if is_dtensor(tensor):
            tensor.detach().copy_(distributed_like(tensor, rows))
        sent += out.nbytes
    for layer in layers:
        layer.follow(expert_map)
    return sent
