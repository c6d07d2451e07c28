"""Reading a checkpoint into a model and its optimizers, in any layout."""

import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from moe_backends._torch import EXTRA_STATE
from moe_integrations.checkpoint.background import finish_background_save
from moe_integrations.checkpoint.contents import Blocks, Contents, Optimizers, state_key
from moe_integrations.checkpoint.folder import Stored
from moe_integrations.collectives.groups import failing_together, from_every_rank
from moe_integrations.layer.base import unwrapped
from moe_integrations.parallel.watch import trust_experts


def load_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizers: Optimizers = ()
) -> Any:
    """Collective of the world. Loads in place, each rank its own part, and returns `extra`.

    It checks names, shapes and checksums before it changes anything. If one rank cannot load, all
    raise. Without `optimizers`, it loads the model alone.
    """
    finish_background_save()
    with failing_together(None):
        stored, contents = Stored(path), Contents(model, optimizers)
        tensors, described = contents.model_blocks(), stored.manifest["optimizers"]
        if len(contents.optimizers) > len(described):
            raise ValueError(
                f"{len(contents.optimizers)} optimizers were given, "
                f"but {str(path)!r} has {len(described)}"
            )
        states = [
            _optimizer_state(number, optimizer, contents, stored, tensors)
            for number, optimizer in enumerate(contents.optimizers)
        ]
        _check_tensors(tensors, stored)
        others = _extra_states(contents, stored)
        stored.check(tensors)
    _check_all_is_used(stored, contents)
    with failing_together(None):
        stored.read_into(tensors, checked=True)
        trust_experts(model)
        if others:
            unwrapped(model).load_state_dict(others, strict=False)
        for optimizer, state in zip(contents.optimizers, states, strict=True):
            optimizer.load_state_dict(state)
    return stored.manifest["extra"]


def _optimizer_state(
    number: int,
    optimizer: Optimizer,
    contents: Contents,
    stored: Stored,
    tensors: dict[str, Blocks],
) -> dict[str, Any]:
    """A state dict for `optimizer`. Its empty tensors are added to `tensors`, to be read into."""
    described, state, groups, index = stored.manifest["optimizers"][number], {}, [], 0
    # The 1-bit optimizers store entries for each replica, and a rank needs few of them.
    is_needed = getattr(optimizer, "_entry_filter", lambda: lambda *_: True)()
    for group in optimizer.param_groups:
        options = None
        for position, parameter in enumerate(group["params"], index):
            name = contents.name_of(parameter)
            if name not in described:
                raise ValueError(f"optimizer {number} in {str(stored.path)!r} did not hold {name}")
            entry = described[name]
            if options is not None and repr(entry["options"]) != repr(options):
                raise ValueError(
                    f"{name} was saved in another parameter group of optimizer {number}"
                )
            options, values = entry["options"], dict(entry["values"])
            for key in (key for key in entry["tensors"] if is_needed(parameter, key)):
                where = state_key(number, name, key)
                values[key] = torch.empty_like(
                    parameter, dtype=stored.tensors[where].properties.dtype
                )
                tensors[where] = contents.blocks(values[key], parameter)
            if values and parameter.numel():
                state[position] = values
        positions = list(range(index, index := index + len(group["params"])))
        groups.append(group | (options or {}) | {"params": positions})
    return {"state": state, "param_groups": groups}


def _check_tensors(tensors: dict[str, Blocks], stored: Stored) -> None:
    for key, blocks in tensors.items():
        if key not in stored.tensors:
            raise ValueError(f"{str(stored.path)!r} has no {key}")
        if stored.tensors[key].size != blocks.shape:
            raise ValueError(
                f"{key} has shape {list(stored.tensors[key].size)} in {str(stored.path)!r}; "
                f"the model needs {list(blocks.shape)}"
            )


def _extra_states(contents: Contents, stored: Stored) -> dict[str, Any]:
    """What modules keep through `get_extra_state`. A tensor among it is filled by the read."""
    states = {}
    for name, value in contents.state.items():
        if not isinstance(value, Tensor) and name not in stored.manifest["model"]:
            raise ValueError(f"{str(stored.path)!r} has no model.{name}")
        if not isinstance(value, Tensor) or name.endswith(EXTRA_STATE):
            states[name] = stored.manifest["model"].get(name, value)
    return states


def _check_all_is_used(stored: Stored, contents: Contents) -> None:
    """Collective. Some rank must want each weight; in a pipeline, no rank wants them all."""
    weights = [key.removeprefix("model.") for key in stored.tensors if key.startswith("model.")]
    unused = {name for name in weights if name not in contents.state}
    if unused := set.intersection(*from_every_rank(unused, None)):
        raise ValueError(f"{str(stored.path)!r} has {sorted(unused)[:3]}, which the model lacks")
