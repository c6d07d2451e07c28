"""Half precision, the compressed exchange and the 1-bit optimizers under MoEStrategy."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision

from moe_integrations import full_state_dict
from moe_integrations.collectives import HalfHookState, half_hook
from moe_integrations.collectives.groups import from_every_rank
from moe_integrations.lightning import MoEStrategy, ReplicaCheck
from moe_integrations.optim import OneBitAdam, OneBitLamb, ZeroOneAdam
from tests.lightning.modules import UNEVEN, Module, fit, loader, trainer_for
from tests.models import assert_same
from tests.optim.cases import STEPS, build, copies_agree
from tests.ranks import run_ranks

ROWS = ((4, 5), (8, 2))


class Compressing(Module):
    def __init__(self, kind, **options):
        super().__init__(experts=4, **options)
        self.kind = kind

    def configure_optimizers(self):
        return build(self.kind, self.parameters())


def run(rank, module, strategy, resume=None, **options):
    options |= {"max_steps": STEPS, "max_epochs": -1, "check_val_every_n_epoch": 10}
    trainer = trainer_for(2, strategy, **options)
    trainer.fit(module, data := loader(ROWS, rank), data, ckpt_path=resume)
    assert copies_agree(module)
    return full_state_dict(module), trainer.optimizers[0]


def resumed(rank, kind, strategy, folder):
    callbacks = [ModelCheckpoint(folder, "saved", every_n_epochs=10), ReplicaCheck(1)]
    expected, optimizer = run(
        rank, Compressing(kind), strategy, callbacks=callbacks, enable_checkpointing=True
    )
    assert optimizer._takeover.stopped
    assert_same(
        run(rank, Compressing(kind, seed=1), strategy, folder / "saved.ckpt")[0], expected, 0
    )


@pytest.mark.slow_except("OneBitLamb-strategy0")
@pytest.mark.parametrize(
    ("kind", "strategy"),
    [
        (OneBitLamb, {"expert_parallel": 2}),
        (ZeroOneAdam, {"expert_parallel": 1}),
        (ZeroOneAdam, {"expert_parallel": 2, "checkpoint": "sharded"}),
    ],
)
def test_the_optimizers_train_and_resume_exactly(kind, strategy, tmp_path):
    run_ranks(2, resumed, kind, strategy, tmp_path)


class Manual(Compressing):
    def __init__(self, kind):
        super().__init__(kind)
        self.automatic_optimization, self.synchronised = False, []

    def training_step(self, batch):
        (optimizer := self.optimizers()).zero_grad()
        self.manual_backward(self.loss(batch))
        grads = from_every_rank([p.grad.tolist() for p in self.parameters()], None)
        self.synchronised.append(any(a == b for a, b in zip(*grads, strict=True)))
        optimizer.step()


def by_hand(rank):
    options = {"gradient_clip_val": None, "limit_val_batches": 0, "accumulate_grad_batches": 1}
    run(rank, module := Manual(OneBitAdam), {"expert_parallel": 1}, **options)
    assert module.synchronised == [True] * 3 + [False] * (STEPS - 3)


@pytest.mark.slow
def test_ddp_stays_stopped_in_manual_optimisation():
    run_ranks(2, by_hand)


def overflowing(rank):
    class Overflowing(Compressing):
        def on_train_start(self):
            spoil = lambda grad: grad * torch.inf if rank and self.global_step == 6 else grad  # noqa: E731
            self.net.dense.bias.register_hook(spoil)

    scaler = torch.amp.GradScaler("cpu", init_scale=16)
    module = Overflowing(OneBitAdam, dtype=torch.float32)
    module.loss = lambda batch: module(batch.float()).square().mean()
    _, optimizer = run(rank, module, {}, plugins=MixedPrecision("16-mixed", "cpu", scaler))
    return optimizer.steps, scaler.get_scale()


@pytest.mark.slow
def test_after_the_freeze_a_dense_overflow_skips_the_step_on_all_ranks():
    assert run_ranks(2, overflowing) == [(STEPS - 1, 8)] * 2


def rounded(rank):
    options = [
        {"reduce_dtype": "fp16", "expert_parallel": 1},
        {"ddp_comm_hook": half_hook, "ddp_comm_state": HalfHookState()},
        {"exchange_dtype": "bf16"},
    ]
    return [fit(rank, UNEVEN[:2], strategy)[0] for strategy in options]


@pytest.mark.slow
def test_one_argument_turns_on_half_precision_on_the_cpu():
    expected = fit(None, UNEVEN[:2])[0]
    for state in run_ranks(2, rounded)[0]:
        assert 1e-7 < max((state[name] - expected[name]).abs().max() for name in state) < 2e-3
    with pytest.raises(ValueError, match="reduce_dtype is 'fp8'"):
        MoEStrategy(reduce_dtype="fp8")
    with pytest.raises(ValueError, match="with a ddp_comm_hook"):
        MoEStrategy(reduce_dtype="fp16", ddp_comm_hook=print)
