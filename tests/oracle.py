"""The formulas of an MoE layer, slowly and in fp64, on those of the conformance suite."""

import math

import torch

from moe_backends.conformance.oracle import GATED, PLAIN, assert_near, expert, expert_mlp, top_k

__all__ = ["GATED", "PLAIN", "assert_near", "expert", "expert_mlp", "moe", "seat", "top_k"]


def seat(ids, capacity):
    """All first choices in token order, then all second choices, and so on."""
    kept, taken = ids.clone(), {}
    for choice in range(ids.shape[1]):
        for token, e in enumerate(ids[:, choice].tolist()):
            taken[e] = taken.get(e, 0) + 1
            if taken[e] > capacity:
                kept[token, choice] = -1
    return kept


def moe(state, x, *, k=2, activation="swiglu", normalize=None, capacity_factor=0):
    """The default layer on x [T, D], from its parameters by name: (y, balance loss, z-loss)."""
    logits = x @ state["router.weight"].T
    probs = logits.softmax(1)
    tokens, experts = probs.shape
    ids = top_k(probs, k)
    weights = probs.gather(1, ids)
    if k > 1 if normalize is None else normalize:
        weights = weights / weights.sum(1, keepdim=True)
    capacity = math.ceil(capacity_factor * k * tokens / experts)
    kept = seat(ids, capacity) if capacity_factor else ids

    names = ("w_in", "w_out", "bias_in", "bias_out")
    y = expert_mlp(x, kept, weights, [state.get(f"experts.{n}") for n in names], activation)
    if "shared.w_in" in state and tokens:
        shared = [state.get(f"shared.{n}") for n in names]
        y = y + torch.stack([expert(token, *shared, activation) for token in x])

    share = torch.bincount(ids.flatten(), minlength=experts).double() / max(tokens * k, 1)
    balance = experts * (share * probs.sum(0) / max(tokens, 1)).sum()
    return y, balance, logits.logsumexp(1).square().sum() / max(tokens, 1)
