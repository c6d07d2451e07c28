"""Checks of the router's product, the gate and top-k."""

import torch
from torch import Tensor

from moe_backends.conformance import oracle
from moe_backends.conformance.oracle import assert_equal, assert_rounded, exact, require
from moe_backends.interface import Backend
from moe_backends.records import GateGradients, GateRule, sum_dtype


def linear(backend: Backend, dtype: torch.dtype) -> None:
    x, w, dy = (torch.randn(shape).to(dtype) for shape in [(9, 21), (5, 21), (9, 5)])
    wide = sum_dtype(dtype)
    assert_rounded(backend.linear(x, w), x.double() @ w.double().T, wide, "product")
    assert_rounded(backend.linear(dy, w.T), dy.double() @ w.double(), wide, "transposed product")
    assert_rounded(backend.linear_weight_grad(x, dy), dy.double().T @ x.double(), wide, "gradient")


def check_gate(
    backend: Backend, logits: Tensor, mask: Tensor | None, bias: Tensor | None, rule: GateRule
) -> None:
    values, wide = exact(logits), sum_dtype(logits.dtype)
    softmax = values.exp() / values.exp().sum(1, keepdim=True)
    scores = 1 / (1 + (-values).exp()) if rule.sigmoid else softmax
    ids = oracle.top_k(scores if bias is None else scores + bias, rule.k)
    weights, probs = scores.gather(1, ids), scores / scores.sum(1, keepdim=True)
    weights = rule.scale * (weights / weights.sum(1, keepdim=True) if rule.normalize else weights)
    real = slice(None) if mask is None else mask
    expected = {
        "weights": weights,
        "probs": probs,
        "importance": probs[real].sum(0),
        "z": values[real].exp().sum(1).log().square().sum(),
    }

    gates = backend.gate(logits, mask, bias, rule)
    assert_equal(gates.ids, ids, "ids")
    assert_equal(gates.counts, ids[real].flatten().bincount(minlength=logits.shape[1]), "counts")
    assert_rounded(gates.entropy, -probs[real].xlogy(probs[real]).sum(), wide, "entropy")
    for name, value in expected.items():
        assert_rounded(getattr(gates, name), value, wide, name)

    for names in (list(expected), ["weights", "importance"], ["z"]):
        grads = {name: torch.randn(expected[name].shape, dtype=wide) for name in names}
        loss = torch.stack([(expected[name] * grad).sum() for name, grad in grads.items()]).sum()
        (right,) = torch.autograd.grad(loss, values, retain_graph=True)
        actual = backend.gate_backward(GateGradients(**grads), logits, mask, ids, rule)
        assert_rounded(actual, right, logits.dtype, f"the gradient through {names}")


def _logits(tokens: int, experts: int, dtype: torch.dtype) -> Tensor:
    """Equal or well apart, so that rounding decides no choice."""
    return (torch.randint(-16, 16, (tokens, experts)) / 4).to(dtype)


def softmax_gate(backend: Backend, dtype: torch.dtype) -> None:
    check_gate(backend, _logits(70, 11, dtype), None, None, GateRule(3, normalize=True))
    logits = _logits(130, 9, dtype).T
    logits[:, 0] = -torch.inf
    check_gate(backend, logits, torch.arange(9) % 3 > 0, None, GateRule(1, scale=2.5))


def sigmoid_gate(backend: Backend, dtype: torch.dtype) -> None:
    bias, mask = torch.randint(3, (20,)).to(sum_dtype(dtype)), torch.rand(37) < 0.7
    check_gate(backend, _logits(37, 20, dtype), mask, bias, GateRule(4, True, True, 2.5))
    check_gate(backend, _logits(5, 2, dtype), None, None, GateRule(2, True))


def gate_of_no_tokens_and_of_many_experts(backend: Backend) -> None:
    check_gate(backend, torch.empty(0, 4), None, None, GateRule(2, normalize=True))
    for experts in (1024, 1025):
        check_gate(backend, _logits(2, experts, torch.float32), None, None, GateRule(2))


def nan_in_a_masked_token_counts_nowhere(backend: Backend) -> None:
    logits, mask, rule = torch.randn(3, 4), torch.tensor([True, False, True]), GateRule(2)
    clean = backend.gate(logits, mask, None, rule)
    logits[1] = torch.nan
    gates = backend.gate(logits, mask, None, rule)
    require(gates.ids[1].tolist() == [0, 1], "the ids of NaN logits are not the first")
    for actual, expected in zip(gates[3:], clean[3:], strict=True):
        assert_equal(actual, expected, "sums")


def top_k_breaks_ties_by_index(backend: Backend, dtype: torch.dtype) -> None:
    values = torch.tensor([-torch.inf, -2.0, -1.0, -0.0, 0.0, 1e-40, 3.0, torch.inf]).to(dtype)
    for tokens, experts, k in [(0, 3, 1), (2, 1, 1), (19, 70, 5), (3, 9, 9), (2, 90, 70)]:
        scores = values[torch.randint(8, (tokens, experts))]
        assert_equal(backend.top_k(scores, k), oracle.top_k(scores, k), f"top {k} of {experts}")
    scores = torch.tensor([[torch.nan] * 3, [1.0, -torch.nan, torch.inf]]).to(dtype)
    assert_equal(backend.top_k(scores, 3), torch.tensor([[0, 1, 2], [1, 2, 0]]), "order of NaN")


IN_EACH_DTYPE = (linear, softmax_gate, sigmoid_gate, top_k_breaks_ties_by_index)
ONCE = (gate_of_no_tokens_and_of_many_experts, nan_in_a_masked_token_counts_nowhere)
