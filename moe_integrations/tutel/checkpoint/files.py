"""Joins and cuts Tutel's per-rank state dicts.

Flattening an expert tensor of each rank and joining them in rank order gives the whole tensor.
Only a sliced output bias and sliced flat weights have padding.
"""

import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from moe_integrations._checks import check_int
from moe_integrations.tutel.system import apply_rank_size_from_pattern

State = dict[str, Any]
COUNT = "_num_global_experts"


def read(path: str, namespace: str) -> tuple[Any, State]:
    """A file's contents, and the state dict that lies at `namespace`, as in "a/b", inside them."""
    if not Path(path).is_file():
        raise ValueError(f"there is no file {path!r}")
    try:
        state = contents = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Damaged bytes can raise nearly anything.
        raise ValueError(
            f"{path!r} is damaged, or holds objects that would run code if loaded"
        ) from error
    for key in filter(None, namespace.split("/")):
        if not isinstance(state, dict) or key not in state:
            raise ValueError(f"namespace is {namespace!r}, but {path!r} has no {key!r}")
        state = state[key]
    if not isinstance(state, dict):
        raise ValueError(f"{path!r} holds a {type(state).__name__}; it must hold a state dict")
    return contents, state


def write(path: str, contents: Any) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(draft := f"{path}.partial", "wb") as file:  # By name, torch hides a full disk.
        torch.save(contents, file)
    os.replace(draft, path)


def rank_paths(pattern: str, size: int) -> list[str]:
    check_int("the number of ranks", size)
    if size > 1 and "{rank}" not in pattern:
        raise ValueError(f"the pattern is {pattern!r}; for {size} ranks it must hold {{rank}}")
    return [apply_rank_size_from_pattern(pattern, rank, size, False) for rank in range(size)]


def read_ranks(pattern: str, size: int, namespace: str, default_experts: int) -> tuple[Any, State]:
    """As `read` for rank 0's file, with every rank's experts joined into it."""
    files = [read(path, namespace) for path in rank_paths(pattern, size)]
    contents, whole = files[0]
    for prefix, experts in layers_in(whole, default_experts).items():
        _check_divides(prefix, experts, size)
        for key in _expert_keys(whole, prefix):
            if missing := [rank for rank, (_, state) in enumerate(files) if key not in state]:
                raise ValueError(f"the file of rank {missing[0]} has no {key}")
            whole[key] = _joined(key, [state[key] for _, state in files], experts)
        _trim_padding(whole, prefix, experts, size)
        whole[prefix + COUNT] = torch.tensor(experts)
    return contents, whole


def write_ranks(pattern: str, size: int, contents: Any, whole: State) -> None:
    """Writes `contents` for each rank, with its part of the experts of `whole`, inside it."""
    paths = rank_paths(pattern, size)
    parts: dict[str, list[Tensor]] = {}
    for prefix, experts in layers_in(whole, 0).items():
        _check_divides(prefix, experts, size)
        parts |= {key: _cut(key, whole[key], experts, size) for key in _expert_keys(whole, prefix)}
    for rank, path in enumerate(paths):
        whole.update({key: pieces[rank].clone() for key, pieces in parts.items()})
        write(path, contents)


def layers_in(state: State, default_experts: int) -> dict[str, int]:
    """The number of experts of each layer, by prefix. In older files the gate's shape tells it."""
    counts = {}
    for key in state:
        match = re.fullmatch(rf"((?:.*\.)?)(?:{COUNT}|experts\.(?:batched_fc1_w|W_fc1))", str(key))
        if match is None:
            continue
        prefix = match[1]
        if prefix + COUNT in state:
            counts[prefix] = int(state[prefix + COUNT])
        elif (gate := state.get(f"{prefix}gates.0.wg.weight")) is not None:
            counts[prefix] = gate.shape[0]
        elif (gate := state.get(f"{prefix}gates.0.sim_matrix")) is not None:
            counts[prefix] = gate.shape[1]
        elif default_experts > 0:
            counts[prefix] = default_experts
        else:
            raise ValueError(f"{prefix}{COUNT} is missing; give the number of experts as an option")
    if not counts:
        raise ValueError(
            f"no Tutel layer is among the keys {list(state)[:4]}; is the namespace right?"
        )
    return counts


def model_dim_of(state: State, prefix: str) -> int | None:
    """From the gate, since flat weights do not show it."""
    names = (f"{prefix}gates.0.{name}.weight" for name in ("wg", "cosine_projector"))
    return next((state[name].shape[1] for name in names if name in state), None)


def _expert_keys(state: State, prefix: str) -> list[str]:
    return [key for key in state if str(key).startswith(f"{prefix}experts.")]


def _check_divides(prefix: str, experts: int, size: int) -> None:
    if experts % size and size % experts:
        raise ValueError(
            f"{prefix}experts has {experts} experts; that or {size} ranks must divide the other"
        )


def _is_flat(key: str) -> bool:
    return bool(re.search(r"experts\.W_fc[123]$", key))


def _joined(key: str, pieces: list[Tensor], experts: int) -> Tensor:
    if re.search(r"batched_fc[12]_bias$", key):
        pieces = [piece.flatten(1) for piece in pieces]  # Older ones are [L, 1, width].
    local = max(experts // len(pieces), 1)
    leads_wrong = not _is_flat(key) and pieces[0].shape[:1] != (local,)
    if leads_wrong or any(piece.shape != pieces[0].shape for piece in pieces):
        raise ValueError(
            f"{key} has the shapes {[list(piece.shape) for piece in pieces]}; with {experts} "
            f"experts on {len(pieces)} ranks each must lead with {local}. Is the rank count right?"
        )
    joined = torch.cat(pieces)
    if _is_flat(key) or len(joined) == experts:
        return joined
    return joined.view(experts, -1, *joined.shape[2:])


def _trim_padding(whole: State, prefix: str, experts: int, size: int) -> None:
    if size <= experts:
        return
    if (bias := f"{prefix}experts.batched_fc2_bias") in whole:
        whole[bias] = whole[bias][:, : whole[f"{prefix}experts.batched_fc2_w"].shape[2]].clone()
    model_dim = model_dim_of(whole, prefix) or 1
    for key in filter(_is_flat, _expert_keys(whole, prefix)):
        by_expert = whole[key].view(experts, -1)
        whole[key] = by_expert[:, : by_expert.shape[1] // model_dim * model_dim].flatten()


def _cut(key: str, whole: Tensor, experts: int, size: int) -> list[Tensor]:
    if size <= experts:
        return list(whole.chunk(size))
    slices = size // experts
    by_expert = whole.view(experts, -1) if _is_flat(key) else whole
    if _is_flat(key) or key.endswith("batched_fc2_bias"):
        by_expert = F.pad(by_expert, (0, -by_expert.shape[1] % slices))
    if by_expert.shape[1] % slices:
        raise ValueError(
            f"{key} has a hidden size of {by_expert.shape[1]}; {slices} slices must divide it"
        )
    pieces = by_expert.reshape(size, -1, *by_expert.shape[2:])
    return list(pieces.unbind() if _is_flat(key) else pieces.split(1))
