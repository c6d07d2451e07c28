"""Reads the checkpoints of fairseq's `moe` branch: NAME-shared.pt, and NAME-rank-N.pt."""

import argparse
import dataclasses
import pickle
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from fairseq.dataclass.configs import FairseqConfig
from fairseq.models import MODEL_DATACLASS_REGISTRY
from fairseq.registry import REGISTRIES
from fairseq.tasks import TASK_DATACLASS_REGISTRY
from torch import Tensor

from moe_integrations.fairseq.blocks import EXPERT_NAMES
from moe_integrations.fairseq.compat import load_plain_data

_EXPERT = re.compile(r"(?P<layer>.*\.moe_layer\.experts)\.(?P<index>\d+)\.(?P<name>.*)")
# What the branch did with no flag for it, or with none given.
_ITS_RULES = {
    "moe_capacity_factor": 1.0,
    "moe_balance_loss": "gshard",
    "moe_balance_scope": "rank",
    "moe_expert_ffn_dim": 0,  # It takes this flag, and never reads it.
}
_ITS_DEFAULTS = {"moe_second_expert_policy": "sampling", "moe_eval_capacity_token_fraction": 0.25}


def read_branch_checkpoint(path: Path) -> dict[str, Any]:
    """One checkpoint of ours, with no optimizer state, from NAME or any one of its files."""
    stem = re.sub(r"(-shared|-rank-\d+)?(\.pt)?$", "", str(path), count=1)
    state = _read(f"{stem}-shared.pt")
    weights = {k.replace(".gate.wg.", ".router."): v for k, v in state["model"].items()}
    routers = [v for k, v in weights.items() if k.endswith(".moe_layer.router.weight")]
    if not routers:
        raise ValueError(f"'{stem}-shared.pt' has no moe_layer.gate.wg; it is not of the branch")
    state["model"] = weights | _stacked_experts(stem, len(routers[0]))
    state["cfg"] = _our_config(state["cfg"], "encoder.version" in weights)
    state.pop("last_optimizer_state", None)
    return state


def _read(file: str) -> dict[str, Any]:
    if not Path(file).is_file():
        raise ValueError(f"{file!r} is missing; a checkpoint needs -shared.pt and each -rank-N.pt")
    try:
        state = load_plain_data(file, map_location="cpu")
    except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise ValueError(f"{file!r} is damaged, or holds more than tensors and flags") from error
    if not isinstance(state, dict) or not state.get("model") or not state.get("cfg"):
        raise ValueError(f"{file!r} is not a fairseq checkpoint with weights and a cfg")
    return state


def _stacked_experts(stem: str, total: int) -> dict[str, Tensor]:
    """The ranks hold consecutive experts. Those after the last expert's hold copies."""
    found: dict[str, dict[tuple[int, int], Tensor]] = defaultdict(dict)
    rank = 0
    while min(map(len, found.values()), default=0) < total:
        for key, tensor in _read(file := f"{stem}-rank-{rank}.pt")["model"].items():
            if not (match := _EXPERT.fullmatch(key)) or match["name"] not in EXPERT_NAMES:
                raise ValueError(f"{file!r} holds {key!r}, which is no part of a plain expert")
            name = f"{match['layer']}.{EXPERT_NAMES[match['name']]}"
            found[name][rank, int(match["index"])] = tensor
        rank += 1
    return {key: torch.stack([held[e] for e in sorted(held)]) for key, held in found.items()}


def _our_config(cfg: dict[str, Any], translates: bool) -> dict[str, Any]:
    """The branch has options that 0.12.2 lacks, and keeps the gate loss's with the criterion."""
    model, criterion = (_as_dict(cfg[name]) for name in ("model", "criterion"))
    model = _ITS_DEFAULTS | {key: value for key, value in model.items() if value is not None}
    model |= _ITS_RULES | {k: v for k, v in criterion.items() if k.startswith("moe_gate_loss")}
    ours = {name: _known(name, node) for name, node in cfg.items()}
    if translates:
        names = {"_name": "transformer_moe", "arch": "transformer_moe"}
        return ours | {"model": argparse.Namespace(**model | names)}
    name = "transformer_lm_moe"
    return ours | {"model": _only(MODEL_DATACLASS_REGISTRY[name], model) | {"_name": name}}


def _known(group: str, node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    registry = REGISTRIES.get(group, {}).get("dataclass_registry", {})
    schema = (TASK_DATACLASS_REGISTRY if group == "task" else registry).get(node.get("_name"))
    schema = schema or getattr(FairseqConfig, group, None)
    return _only(schema, node) if dataclasses.is_dataclass(schema) else node


def _only(schema: Any, node: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in node.items() if key in schema.__dataclass_fields__}


def _as_dict(node: Any) -> dict[str, Any]:
    return vars(node) if isinstance(node, argparse.Namespace) else node or {}
