"""Each optimizer against a transcription of its formulas, with all workers in one process."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from moe_integrations.collectives.groups import from_every_rank
from moe_integrations.optim import OneBitAdam, OneBitLamb, ZeroOneAdam
from tests.collectives.transcription import Transcription
from tests.optim.cases import LOCAL_STEPS, SCHEDULES, STEPS, build
from tests.ranks import run_ranks

B1, B2, DECAY = 0.9, 0.999, 0.1
OTHER_OPTIONS = {"bias_correction": False, "eps_inside_sqrt": True, "eps": 1e-3, "max_grad_norm": 2}


def rate(step):
    return 0.0 if step == 7 else 0.05 / step**0.5  # Step 7 is a whole interval of 0/1 Adam.


class Formulas:
    """Flat vectors of five tensors. The last, and part of the third, are idle until step 6."""

    def __init__(
        self, workers, bias_correction=True, eps_inside_sqrt=False, eps=1e-8, max_grad_norm=0
    ):
        self.workers, self.sizes = workers, [0, 1, 7, 8 * workers + 1, 5]
        self.corrected, self.inside, self.eps = bias_correction, eps_inside_sqrt, eps
        self.limit, self.exchange = max_grad_norm, Transcription()
        self.start = torch.linspace(-1, 1.5, sum(self.sizes), dtype=torch.float64)

    def gradient(self, p, step, worker):
        generator = torch.Generator().manual_seed(10 * step + worker)
        g = p + torch.randn(len(p), generator=generator, dtype=torch.float64)
        g[1:8] *= 0.1
        g[:1] *= worker == 0  # The others have no gradient for this tensor.
        g[5:8] *= step >= 6
        g[-5:] *= step >= 6
        return g

    def gradients(self, p, step, exact):
        g = torch.stack(
            [self.gradient(p.expand(self.workers, -1)[w], step, w) for w in range(self.workers)]
        )
        g = g.mean(0, keepdim=True) if exact else g
        norm = g.square().sum(1).mean().sqrt()
        return g * min(1, self.limit / (norm + 1e-6)) if self.limit else g

    def each(self, function, x):
        """A number for each tensor, repeated for its elements."""
        return torch.cat([function(t).expand(len(t)) for t in x.split(self.sizes) if len(t)])

    def hat(self, beta, count):
        return 1 - beta**count if self.corrected else 1

    def d(self, v, floor=0.0):
        root = v.sqrt().clamp(min=floor)
        return (root**2 + self.eps).sqrt() if self.inside else root + self.eps

    def frozen(self, v):
        """(the floor, a compression that evens out the tensors)"""
        size, overall = self.each(torch.mean, v).sqrt(), v.mean().sqrt()
        size = size.where(size >= 0.01 * overall, overall)
        return 0.1 * size, lambda x: self.exchange(x * overall / size) * size / overall

    def adam(self):
        p, m, v = self.start, 0, 0
        for t in range(1, STEPS + 1):
            g = self.gradients(p, t, exact=t <= 3)
            if t <= 3:
                m, v = B1 * m + (1 - B1) * g[0], B2 * v + (1 - B2) * g[0] ** 2
                d = self.d(v / self.hat(B2, t))
            else:
                floor, compress = self.frozen(v / self.hat(B2, 3))
                m, d = compress(B1 * m + (1 - B1) * g), self.d(v / self.hat(B2, 3), floor)
            yield (p := p - rate(t) * (m / self.hat(B1, t) / d + DECAY * p))

    def lamb(self):
        p, m, v, mean_c, r = self.start, 0, 0, 0, 1
        for t in range(1, 4):
            g = self.gradients(p, t, exact=True)[0]
            m, v = B1 * m + (1 - B1) * g, B2 * v + (1 - B2) * g**2
            u = m / self.hat(B1, t) / self.d(v / self.hat(B2, t)) + DECAY * p
            c = (self.each(torch.norm, p) / self.each(torch.norm, u)).clamp(0.01, 10)
            mean_c = 0.9 * mean_c + 0.1 * c
            yield (p := p - rate(t) * c * u)
        v = live = v / self.hat(B2, 3)
        floor, compress = self.frozen(v)
        for t in range(4, STEPS + 1):
            before, m = m, compress(B1 * m + (1 - B1) * self.gradients(p, t, exact=False))
            live = B2 * live + (1 - B2) * ((m - B1 * before) / (1 - B1)) ** 2
            u = (bare := m / self.hat(B1, t) / self.d(v, floor)) + DECAY * p
            q = (self.each(torch.norm, bare) / self.each(torch.norm, u)).clamp(max=1)
            wanted = q * self.each(torch.max, self.d(v, floor) / self.d(live, floor)) + 1 - q
            r = wanted.clamp(0.5, 4).clamp(0.9 * r, 1.1 * r)
            yield (p := p - rate(t) * mean_c / (1 - 0.9**3) * r * u)

    def zero_one(self):
        p, m, v, updates = self.start, 0, 0, 0
        for t in range(1, 6):
            g = self.gradients(p, t, exact := t in (1, 2, 4))
            if exact:
                v, updates = B2 * v + (1 - B2) * g[0] ** 2, updates + 1
            floor, compress = self.frozen(v / self.hat(B2, updates))
            m = B1 * m + (1 - B1) * (g[0] if exact else compress(g))
            d = self.d(v / self.hat(B2, updates), floor if t > 2 else 0.0)
            yield (p := p - rate(t) * (m / self.hat(B1, t) / d + DECAY * p))
        self.exchange, anchor, moved, rates = Transcription(), p, 0, 0
        for t in range(6, STEPS + 1):
            m = B1 * m + (1 - B1) * self.gradients(p, t, exact=False)
            moved, rates = (
                moved - rate(t) * m / self.hat(B1, t) / d,
                rates + rate(t) / self.hat(B1, t),
            )
            anchor = anchor * (1 - rate(t) * DECAY)
            if t not in LOCAL_STEPS:
                m = compress(-moved * d / rates if rates else m)
                anchor, moved, rates = anchor - rates * m / d, 0, 0
            yield (p := anchor + moved)


def compare(rank, size):
    transcriptions = {
        OneBitAdam: Formulas.adam,
        OneBitLamb: Formulas.lamb,
        ZeroOneAdam: Formulas.zero_one,
    }
    for kind, options in [(kind, options) for kind in SCHEDULES for options in ({}, OTHER_OPTIONS)]:
        formulas = Formulas(size, **options)
        weights = [nn.Parameter(part.clone()) for part in formulas.start.split(formulas.sizes)]
        optimizer = build(kind, weights, **options)
        for step, expected in enumerate(transcriptions[kind](formulas), 1):
            grads = formulas.gradient(torch.cat(weights).detach(), step, rank)
            for weight, grad in zip(weights, grads.split(formulas.sizes), strict=True):
                weight.grad = None if rank and len(grad) == 1 else grad
            optimizer.param_groups[0]["lr"] = rate(step)
            optimizer.step()
            own, where = torch.cat(weights).detach(), (kind, options, step)
            assert (own - expected.expand(size, -1)[rank]).abs().max() < 1e-5, where
            local = kind is ZeroOneAdam and step in LOCAL_STEPS
            assert optimizer.replicas_agree != local
            assert local or all(torch.equal(own, theirs) for theirs in from_every_rank(own, None))


@pytest.mark.slow_except("2")
@pytest.mark.parametrize("size", [2, 3])
def test_every_phase_equals_the_formulas(size):
    run_ranks(size, compare, size)


def test_so_does_one_process():
    compare(0, 1)


def test_the_warm_up_is_adamw():
    ours, theirs = ([nn.Parameter(torch.ones(5).double()) for _ in range(3)] for _ in range(2))
    options = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.2}
    optimizers = [
        kind([{"params": p[:2]}, {"params": p[2:], "weight_decay": 0}], **options)
        for kind, p in ((OneBitAdam, ours), (torch.optim.AdamW, theirs))
    ]
    for step in range(6):
        for index, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            a.grad = b.grad = None if step % 3 == index else torch.randn(5).double()
        for optimizer in optimizers:
            optimizer.step()
        assert_close(ours, theirs, rtol=0, atol=1e-14)


def test_zero_one_adam_s_variance_updates_grow_rarer():
    optimizer = ZeroOneAdam([nn.Parameter(torch.ones(1))], var_update_scaler=3, var_freeze_step=40)
    exact = [step for step in range(1, 99) if optimizer._is_exact(step)]
    assert exact == [1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 32, 40]


def test_lamb_reports_its_coefficients():
    weights = [nn.Parameter(torch.full((4,), value)) for value in (0.5, 0.0, 20.0)]
    optimizer = OneBitLamb(weights)
    for weight in weights:
        weight.grad = torch.ones(4)  # The first update is all ones.
    optimizer.step()
    first = optimizer.get_lamb_coeffs()
    optimizer.step()
    assert first == pytest.approx([0.5, 1, 10])
