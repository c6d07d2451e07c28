"""What all ranks must agree on to share a model."""

import dataclasses
import inspect
from collections.abc import Collection, Hashable, Mapping
from typing import Any

from torch import nn

from moe_integrations.collectives.groups import require_same
from moe_integrations.experts.expert_map import ShardSpec
from moe_integrations.layer.base import ShardableLayer

_MAY_DIFFER = ("training", "backend", "device", "idle", "placement", "exchange")


def facts_of(name: str, layer: ShardableLayer, specs: dict[str, ShardSpec]) -> dict[str, Any]:
    """Its tensors and its options, each under the words that an error would use."""
    what = f"the MoE layer {name!r}"
    facts = {what: _tensors(layer, specs)}
    modules = dict(layer.named_modules()) | dict(layer.experts.named_modules(prefix="experts"))
    for path, module in modules.items():
        for option, value in _options(module).items():
            facts[f"{'.'.join(filter(None, (path, option)))} of {what}"] = value
    return facts


def _tensors(layer: ShardableLayer, specs: dict[str, ShardSpec]) -> str:
    full = {id(t): specs[name].shape for name, t in layer.expert_tensors().items() if name in specs}
    tensors = [
        f"{name} {list(full.get(id(tensor), tensor.shape))} {tensor.dtype}"
        f"{' on meta' * tensor.is_meta}"
        for name, tensor in (*layer.named_parameters(), *layer.named_buffers())
    ]
    return f"{layer.num_experts} experts, {', '.join(tensors)}"


def _options(module: nn.Module) -> dict[str, Any]:
    """A user's own attributes are left out, since they may hold a rank or a seed."""
    kind = type(module)
    options: dict[str, Any] = {"class": kind.__name__}
    if kind.__module__.startswith("torch.nn.") and "container" not in kind.__module__:
        return options | {"options": module.extra_repr()}
    bases = [base for base in kind.__mro__ if _is_known(base)]
    arguments = {name for base in bases for name in inspect.signature(base).parameters}
    for name, value in vars(module).items():
        if name.startswith("_") or name in _MAY_DIFFER:
            continue
        if _is_known(type(value)) and dataclasses.is_dataclass(value):
            options |= {name: repr(value)} if isinstance(value, Hashable) else {}  # If frozen.
        elif _is_known(kind) or name in arguments:
            value = value.__name__ if inspect.isroutine(value) else value
            options |= {name: value} if isinstance(value, int | float | str | None) else {}
    return options


def _is_known(kind: type) -> bool:
    return kind.__module__.startswith(("moe_integrations.", "transformers."))


def require_same_trained(trained: Mapping[int, Collection[str]]) -> None:
    """The names of the weights that train, on each of the ranks that average their gradients."""
    sets = [set(names) for names in trained.values()]
    for name in sorted(set.union(*sets) - set.intersection(*sets)):
        states = {r: "it trained" if name in names else "it frozen" for r, names in trained.items()}
        require_same(name, states, "Freeze the same weights on every rank")
