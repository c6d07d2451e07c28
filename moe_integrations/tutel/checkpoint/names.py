"""Translates a state dict between the names and shapes of Tutel's layer and those of `MoE`."""

import re

import torch

from moe_integrations.tutel.checkpoint.files import COUNT, State, layers_in, model_dim_of
from moe_integrations.tutel.experts import llama_parameters

_W_IN = "experts.w_in"  # Each layer of ours has this key.
# (Tutel's name, ours, whether one is the other's transpose)
_FFN = [
    ("batched_fc1_w", "w_in", False),
    ("batched_fc2_w", "w_out", True),
    ("batched_fc1_bias", "bias_in", False),
    ("batched_fc2_bias", "bias_out", False),
]
_LINEAR_GATE = [("wg.weight", "weight", False)]
_COSINE_GATE = [
    ("sim_matrix", "weight", True),
    ("cosine_projector.weight", "projection", False),
    ("cosine_projector.bias", "projection_bias", False),
    ("temperature", "log_sharpness", False),
]


def _move(state: State, old: str, new: str, transpose: bool) -> None:
    if old in state:
        tensor = state.pop(old)
        state[new] = tensor.mT.contiguous() if transpose else tensor


def _indices(state: State, prefix: str) -> list[str]:
    matches = (re.match(rf"{re.escape(prefix)}(\d+)\.", key) for key in state)
    return sorted({match[1] for match in matches if match})


def from_tutel(whole: State) -> State:
    state = dict(whole)
    for prefix, count in layers_in(whole, 0).items():
        experts = f"{prefix}experts."
        state.pop(prefix + COUNT, None)
        for theirs, ours, transpose in _FFN:
            _move(state, experts + theirs, experts + ours, transpose)
        if f"{experts}W_fc1" in state:
            if (model_dim := model_dim_of(state, prefix)) is None:
                raise ValueError(
                    f"{experts}W_fc1 is flat, and no known gate shows its width; keep the names"
                )
            flats = [state.pop(f"{experts}W_fc{i}") for i in (1, 2, 3)]
            weights = llama_parameters(flats, count, model_dim, len(flats[0]) // count // model_dim)
            state[f"{experts}w_in"], state[f"{experts}w_out"] = weights.w_in, weights.w_out
        _add_missing_bias(state, experts)

        gates = _indices(state, f"{prefix}gates.")
        for index in gates:
            router = f"{prefix}router.{index}." if len(gates) > 1 else f"{prefix}router."
            for theirs, ours, transpose in _LINEAR_GATE + _COSINE_GATE:
                _move(state, f"{prefix}gates.{index}.{theirs}", router + ours, transpose)
    return state


def _add_missing_bias(state: State, experts: str) -> None:
    """Tutel may have one bias of the two; `MoE` has both or none."""
    if f"{experts}bias_in" in state or f"{experts}bias_out" in state:
        for side in ("in", "out"):
            zeros = torch.zeros_like(state[f"{experts}w_{side}"][..., 0])
            state.setdefault(f"{experts}bias_{side}", zeros)


def to_tutel(weights: State) -> State:
    """A state dict that has Tutel's names already is left as it is."""
    state = dict(weights)
    for prefix in (key.removesuffix(_W_IN) for key in weights if key.endswith(_W_IN)):
        experts = f"{prefix}experts."
        w_in, w_out = state[f"{experts}w_in"], state[f"{experts}w_out"]
        gated = w_in.shape[1] == 2 * w_out.shape[2]
        alien = ("shared.", "router.selection_bias", *(["experts.bias_"] if gated else []))
        alien = tuple(prefix + name for name in alien)
        if found := [key for key in state if key.startswith(alien)]:
            raise ValueError(f"{found[0]} has no counterpart in Tutel's layer")
        state[prefix + COUNT] = torch.tensor(len(w_in))
        if gated:
            del state[f"{experts}w_in"], state[f"{experts}w_out"]
            for number, weight in enumerate((*w_in.chunk(2, dim=1), w_out), 1):
                state[f"{experts}W_fc{number}"] = weight.mT.flatten()
        for theirs, ours, transpose in _FFN:
            _move(state, experts + ours, experts + theirs, transpose)

        routers = {f"{prefix}router.{i}.": i for i in _indices(state, f"{prefix}router.")}
        for router, index in (routers or {f"{prefix}router.": "0"}).items():
            names = _COSINE_GATE if f"{router}projection" in state else _LINEAR_GATE
            for theirs, ours, transpose in names:
                _move(state, router + ours, f"{prefix}gates.{index}.{theirs}", transpose)
    return state
