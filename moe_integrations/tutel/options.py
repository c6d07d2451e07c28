"""Reads the dicts and strings that configure a Tutel layer, and leaves them as they are."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from moe_integrations._checks import check_choice
from moe_integrations.tutel.experts import FusedExpertsNetwork, LlamaFFNNetwork
from moe_integrations.tutel.gates import CosineTopKGate, LinearTopKGate

_EXPERTS = {"ffn": FusedExpertsNetwork, "llama_ffn": LlamaFFNNetwork, "custom": None}
_GATES = {"top": LinearTopKGate, "cosine_top": CosineTopKGate, "custom": None}
_COUNT_KEYS = ("count_per_node", "num_experts_per_device")


def reseed(seed: int | None) -> None:
    if seed is not None:
        torch.manual_seed(seed)


def experts_per_rank(experts: object) -> int | float:
    if isinstance(experts, nn.Module):
        return len(experts) if isinstance(experts, nn.ModuleList) else 1
    if not isinstance(experts, Mapping):
        raise TypeError(f"experts is {experts!r}; it must be a dict or an nn.Module")
    counts = {experts[key] for key in _COUNT_KEYS if key in experts} or {1}
    if len(counts) > 1:
        raise ValueError(f"experts gives {' and '.join(_COUNT_KEYS)} as {counts}; give one")
    return counts.pop()


def local_and_slices(count: int | float, ranks: int) -> tuple[int, int]:
    """From `count_per_node`, where -s and 1 / s mean s ranks to an expert."""
    if isinstance(count, int) and count > 0:
        return count, 1
    slices = -count if isinstance(count, int) else round(1 / count) if 0 < count <= 1 else 0
    if slices < 1 or ranks % slices:
        raise ValueError(
            f"count_per_node is {count}; it must be a positive integer, or minus a divisor of the "
            f"{ranks} ranks"
        )
    return 1, slices


def build_experts(experts: Any, model_dim: int, local: int, slices: int) -> nn.Module:
    if isinstance(experts, nn.Module):
        return experts if isinstance(experts, nn.ModuleList) else nn.ModuleList([experts])
    options = {key: value for key, value in experts.items() if key not in _COUNT_KEYS}
    build = _class_of("experts", options, _EXPERTS)
    older = "local_experts" in inspect.signature(build).parameters
    count_key = "local_experts" if older else "num_experts_per_device"
    given = {"model_dim": model_dim, count_key: local, "sharded_count": slices}
    return _built("experts", build, options | given)


def build_gates(
    gate_type: Any, model_dim: int, experts: int, seed: int | None, fp32_gate: bool | None
) -> Any:
    if isinstance(gate_type, str) and (match := re.fullmatch(r"Top(\d+)Gate", gate_type)):
        gate_type = {"type": "top", "k": int(match[1])}
    specs = gate_type if isinstance(gate_type, list | tuple) else [gate_type]
    if not specs or not all(isinstance(spec, Mapping) for spec in specs):
        raise ValueError(
            f"gate_type is {gate_type!r}; it must be like 'Top2Gate', a dict, or dicts"
        )
    gates = nn.ModuleList()
    for index, spec in enumerate(specs):
        options = dict(spec) if fp32_gate is None else {"fp32_gate": fp32_gate, **spec}
        build = _class_of("gate_type", options, _GATES)
        reseed(None if seed is None else seed + index)
        sizes = {"model_dim": model_dim, "num_global_experts": experts}
        gate = _built("gate_type", build, options | sizes)
        if not hasattr(gate, "top_k"):
            raise ValueError(f"the gate {type(gate).__name__} has no top_k; give it one")
        for name, default in (("gate_noise", 0.0), ("capacity_factor", 1.0)):
            setattr(gate, name, getattr(gate, name, options.get(name, default)))
        gates.append(gate)
    return gates


def slice_mode_of(parallel_type: str) -> str:
    """Tutel's degrees between its two ends give the same values, so they take the nearer end."""
    if match := re.fullmatch(r"adaptive:(\d+)", str(parallel_type)):
        return "model" if int(match[1]) > 1 else "data"
    check_choice("parallel_type", parallel_type, ["data", "model", "auto", "adaptive:<r>"])
    return parallel_type


def _class_of(what: str, options: dict[str, Any], classes: Mapping[str, Any]) -> Any:
    """Takes the keys that name the class out of `options`."""
    kind = options.pop("type", None)
    check_choice(f"{what}['type']", kind, classes)
    if kind == "custom" and "module" not in options:
        raise ValueError(f"{what}['type'] is 'custom', which needs a class as {what}['module']")
    return classes[kind] or options.pop("module")


def _built(what: str, build: Any, options: dict[str, Any]) -> nn.Module:
    signature = inspect.signature(build)
    try:
        signature.bind(**options)
    except TypeError as error:
        raise ValueError(f"{what}: {error}; its keys may be {list(signature.parameters)}") from None
    return build(**options)
