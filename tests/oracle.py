"""The formulas of an MoE layer, slowly and in fp64. Nothing here comes from the product."""

import math

import torch


def _gelu(a):
    return a * (1 + torch.erf(a / math.sqrt(2))) / 2


def _silu(a):
    return a / (1 + torch.exp(-a))


def _clamped_swiglu(a, b):
    a, b = a.clamp(max=7), b.clamp(-7, 7)
    return a / (1 + torch.exp(-1.702 * a)) * (b + 1)


PLAIN = {"relu": lambda a: a * (a > 0), "gelu": _gelu, "silu": _silu}
GATED = {
    "swiglu": lambda a, b: _silu(a) * b,
    "geglu": lambda a, b: _gelu(a) * b,
    "clamped_swiglu": _clamped_swiglu,
}


def expert(token, w_in, w_out, bias_in, bias_out, activation):
    pre = w_in @ token + (0 if bias_in is None else bias_in)
    if activation in GATED:
        hidden = GATED[activation](*pre.chunk(2))
    else:
        hidden = PLAIN.get(activation, activation)(pre)
    return w_out @ hidden + (0 if bias_out is None else bias_out)


def expert_mlp(x, ids, weights, parameters, activation):
    """y[t] = Σ weights[t, j] · expert ids[t, j] of x[t]. Every input stays in the graph."""
    experts = [[None] * len(parameters[0]) if p is None else p.unbind() for p in parameters]
    zero = sum(t[:0].sum() for t in (x, weights, *parameters) if t is not None)
    rows = [x.new_zeros(0, parameters[1].shape[1]) + zero]
    for token, chosen, token_weights in zip(x, ids.tolist(), weights, strict=True):
        y = x.new_zeros(parameters[1].shape[1])
        for e, weight in zip(chosen, token_weights, strict=True):
            if e >= 0:
                y = y + weight * expert(token, *(p[e] for p in experts), activation)
        rows.append(y[None])
    return torch.cat(rows)


def top_k(scores, k):
    rows = [sorted(range(len(row)), key=lambda e: (-row[e], e))[:k] for row in scores.tolist()]
    return torch.tensor(rows, dtype=torch.int64).reshape(len(scores), k)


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


def assert_near(actual, expected, tolerance, what=""):
    """The largest error is within `tolerance` of the largest expected value."""
    assert actual.shape == expected.shape, what
    if expected.numel():
        error = (actual.detach().double() - expected.detach().double()).abs().max().item()
        bound = tolerance * expected.detach().abs().max().item()
        assert error <= bound, f"{what}: error {error:.3g} exceeds {bound:.3g}"
