"""Weights and optimizer state as one process would have them."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from moe_integrations.collectives.dtensors import distributed_like, is_dtensor, whole
from moe_integrations.collectives.groups import from_every_rank, rank_in
from moe_integrations.collectives.rooted import gather_to_rank0
from moe_integrations.layer.base import SHARD_KEY, unwrapped
from moe_integrations.parallel.tensors import TensorShard, held_experts, sharded_layers


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Collective. On rank 0, a CPU copy of the state dict of one process; {} on the others.

    Rank 0 is the first of the layout's mesh. The tensors are gathered one at a time.
    """
    return gathered_like(model, model_state(model))


def gathered_like(model: nn.Module, values: dict[str, Any]) -> dict[str, Any]:
    """Collective. `full_state_dict` for other values of the model's tensors, such as an average."""
    return gathered_part(model, values, model_state(model))


def gathered_part(model: nn.Module, values: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Collective. `gathered_like` for `own`, some entries of `model_state`."""
    held, root, state = held_experts(model), _is_root(model), {}
    for name, like in own.items():
        if isinstance(value := values[name], Tensor):
            value = _gathered(name, whole(value), held.get(id(like)), root)
        if root:
            state[name] = value
    return state


def model_state(model: nn.Module) -> dict[str, Any]:
    """The model's own parameters and buffers, by their one-process names.

    It makes FSDP2 put its shards back, so call it before `held_experts`.
    """
    state = unwrapped(model).state_dict(keep_vars=True)
    return {_plain(name): value for name, value in state.items() if not name.endswith(SHARD_KEY)}


def _plain(name: str) -> str:
    """Without the traces of `torch.compile` on a part of the model."""
    return name.replace("_orig_mod.", "")


def full_optimizer_state(
    model: nn.Module, optimizer: Optimizer, held: dict[int, TensorShard] | None = None
) -> dict[str, Any]:
    """Collective. On rank 0, a CPU copy of the optimizer's one-process state dict; else {}.

    `held` is for an optimizer that has copies of the model's parameters.
    """
    model_state(model)
    held, root = held or held_experts(model), _is_root(model)
    # Our own optimizers keep different state on each replica.
    own = getattr(optimizer, "gathered_state_dict", optimizer.state_dict)()
    state: dict[int, Any] = {}
    for index, parameter in enumerate(parameters_of(optimizer)):
        entries, how = own["state"].get(index, {}), held.get(id(parameter))
        described = {
            key: value.dtype if follows(key, value, parameter, how) else on_cpu(value)
            for key, value in entries.items()
        }
        if how is not None:  # A rank has no state for a module that another rank holds.
            described = max(from_every_rank(described, how.placement.group("exchange")), key=len)
        for key, value in described.items():
            if isinstance(value, torch.dtype):
                mine = entries[key] if key in entries else torch.zeros_like(parameter, dtype=value)
                value = _gathered(key, whole(mine), how, root)
            state.setdefault(index, {})[key] = value
    return own | {"state": state} if root else {}


def own_state_dict(model: nn.Module, full: dict[str, Any]) -> dict[str, Any]:
    """This rank's part of a one-process state dict, ready for `load_state_dict` under FSDP2 too."""
    present = unwrapped(model).state_dict(keep_vars=True)
    held, own = held_experts(model), copy.copy(full)
    for name, value in present.items():
        if name.endswith(SHARD_KEY):
            own.setdefault(name, value)
        elif (key := name if name in own else _plain(name)) in own:
            own[name] = _own(name, own.pop(key), value, held.get(id(value)))
    return own


def own_optimizer_state(
    model: nn.Module,
    optimizer: Optimizer,
    full: dict[str, Any],
    held: dict[int, TensorShard] | None = None,
) -> dict[str, Any]:
    """This rank's part of a one-process optimizer state dict, ready for `load_state_dict`."""
    held, state = held or held_experts(model), {}
    for index, parameter in enumerate(parameters_of(optimizer)):
        if index in full["state"] and parameter.numel():
            entries, how = full["state"][index].items(), held.get(id(parameter))
            state[index] = {key: _own(key, value, parameter, how) for key, value in entries}
    return full | {"state": state}


def _own(name: str, value: Any, like: Any, how: TensorShard | None) -> Any:
    """`value`, cut as `like` is, if it has the one-process shape of `like`."""
    if not isinstance(value, Tensor) or not isinstance(like, Tensor) or is_dtensor(value):
        return value
    if how is not None and value.shape == how.known_spec(name).shape:
        value = how.known_spec(name).take(value.detach(), how.shard)
    return distributed_like(like, value) if value.shape == like.shape else value


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def follows(key: str, value: object, parameter: Tensor, how: TensorShard | None) -> bool:
    """Whether an optimizer's `value` has an element for each of the parameter's."""
    if not isinstance(value, Tensor):
        return False
    if value.shape != parameter.shape and value.ndim and how and how.placement.exchange_size > 1:
        raise ValueError(
            f"The optimizer's {key!r} has shape {list(value.shape)} for experts of shape "
            f"{list(parameter.shape)}; only an element-wise optimizer's state fits every layout"
        )
    return value.shape == parameter.shape


def _is_root(model: nn.Module) -> bool:
    return next((p.position for _, p in sharded_layers(model)), rank_in(None)) == 0


def on_cpu(value: Any) -> Any:
    return whole(value).to("cpu", copy=True) if isinstance(value, Tensor) else value


def _gathered(name: str, tensor: Tensor, how: TensorShard | None, root: bool) -> Tensor | None:
    if how is None:
        return on_cpu(tensor) if root else None
    spec, placement = how.known_spec(name), how.placement
    if placement.position >= placement.exchange_size:  # The first replica has it all.
        return None
    flat = gather_to_rank0(tensor.flatten(), placement.group("exchange"))
    return None if flat is None else spec.join(flat.cpu(), how.expert_map.shards)
