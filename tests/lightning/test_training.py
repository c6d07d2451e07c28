"""Training under `MoEStrategy` equals stock Lightning on one device with the joined batches."""

import functools

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

from moe_integrations import add_aux_loss
from moe_integrations.collectives.groups import from_every_rank
from moe_integrations.routing import Router
from tests.lightning.modules import (
    UNEVEN,
    Float32,
    Manual,
    Module,
    fit,
    loader,
    outcome,
    trainer_for,
)
from tests.models import DIM, LR, Net, assert_same, tokens
from tests.oracle import assert_near
from tests.ranks import run_ranks


def assert_all_equal(results, expected):
    assert_same(results[0][0], expected[0])
    for result in results:
        assert_same(result[1:], expected[1:])


def check(sizes, strategy=None, **options):
    ranks = len(sizes) * (strategy or {}).get("tensor_parallel", 1)
    results = run_ranks(ranks, functools.partial(fit, **options), sizes, strategy)
    assert_all_equal(results, fit(None, sizes, **options))


@pytest.mark.slow_except("((4, 5, 6, 7, 1), (8, 2), ())-{}-sized")
@pytest.mark.parametrize("stream", [False, True], ids=["sized", "iterable"])
@pytest.mark.parametrize(
    ("sizes", "strategy"),
    [
        (UNEVEN[:1], {}),
        (UNEVEN[:3], {}),
        (UNEVEN[2::-1], {}),  # Rank 0 has nothing.
        (UNEVEN, {"expert_parallel": 2}),
        (UNEVEN, {"expert_parallel": 2, "expert_slices": 2}),
        (UNEVEN, {"expert_parallel": 2, "fsdp": True}),
        (UNEVEN, {"two_level": True, "ranks_per_node": 2, "chunks": 2}),
        (UNEVEN[:2], {"expert_parallel": 2, "tensor_parallel": 2}),
    ],
    ids=str,
)
def test_uneven_batches_in_each_layout(sizes, strategy, stream):
    check(sizes, strategy, stream=stream)


@pytest.mark.slow_except("{'net': {'reentrant': True}, 'limit_val_batches': 0}")
@pytest.mark.parametrize(
    "options",
    [
        {"net": {"reentrant": True}, "limit_val_batches": 0},
        {"net": {"reentrant": False}},
        {"net": {"balance_scope": "step"}, "accumulate_grad_batches": 5, "max_epochs": 1},
        {"gradient_clip_algorithm": "value", "gradient_clip_val": 0.01},
        {"limit_train_batches": 0.6, "val_check_interval": 2, "limit_val_batches": 3},
        {"max_steps": 4, "precision": "64-true"},
    ],
    ids=str,
)
def test_trainer_options(options):
    check(UNEVEN[:3], **options)


class Late(Module):
    def build(self):
        self.net = None

    def configure_model(self):
        self.net = self.net or Net(self.seed, **self.net_options)


class OwnAuxLoss(Module):
    def training_step(self, batch):
        return add_aux_loss(self, super().training_step(batch))


@pytest.mark.slow
def test_layers_built_late_or_on_the_meta_device():
    results = run_ranks(3, fit, UNEVEN[:3], {}, Late, {"device": "meta"})
    assert_all_equal(results, fit(None, UNEVEN[:3]))


@pytest.mark.slow
def test_a_module_that_adds_the_auxiliary_loss_itself():
    check(UNEVEN[:3], kind=OwnAuxLoss)


def test_manual_optimisation_with_replicas():
    check(
        UNEVEN,
        {"expert_parallel": 2},
        kind=Manual,
        accumulate_grad_batches=1,
        gradient_clip_val=None,
    )


def targets_in(batch):
    return (batch[:, 0] > 0).sum()


class Masked(Module):
    def training_step(self, batch):
        return self(batch)[batch[:, 0] > 0].square().sum() / targets_in(batch).clamp(min=1)


@pytest.mark.slow
def test_a_loss_that_is_a_mean_over_target_tokens():
    check(UNEVEN[:3], {"count": targets_in}, kind=Masked)


class Biased(Module):
    def build(self):
        torch.manual_seed(0)
        self.net = Net(router=Router(DIM, 24, bias_rate=0.01, dtype=torch.float64)).layers[0]

    def on_train_end(self):
        assert self.net.router.selection_bias.any() == (self.trainer.world_size > 1)


@pytest.mark.slow
def test_the_selection_bias_moves_alike_in_any_layout():
    first, second = (
        run_ranks(3, fit, UNEVEN[:3], layout, Biased) for layout in ({}, {"expert_parallel": 1})
    )
    assert_all_equal(first, second[0])


def sampled(rank, ranks):
    class Recording(OwnAuxLoss):
        def on_train_batch_end(self, outputs, batch, index):
            if not (ranks and self.trainer.strategy.is_filler):
                self.seen += batch[:, 0].tolist()

    module, data = Recording(rank), tokens(17, 0)
    trainer = trainer_for(
        ranks, use_distributed_sampler=True, max_epochs=1, accumulate_grad_batches=1
    )
    order = torch.randperm(17, generator=torch.Generator().manual_seed(0))  # The sampler's.
    loaders = (
        (DataLoader(data, 4), DataLoader(data, 4))
        if ranks
        else (DataLoader(data[order], 8), DataLoader(data, 8))
    )
    trainer.fit(module, *loaders)
    return outcome(trainer, module), module.seen


def test_the_default_sampler_repeats_none_of_17_samples():
    results = run_ranks(2, sampled, 2)
    assert sorted(results[0][1] + results[1][1]) == sorted(tokens(17, 0)[:, 0].tolist())
    assert_all_equal([result for result, _ in results], sampled(0, None)[0])


class TwoLoaders(OwnAuxLoss):
    def loss(self, batch):
        return super().loss(batch["a"]) + 2 * super().loss(batch["b"])


def combined(rank, ranks):
    module, sizes, trainer = TwoLoaders(), UNEVEN[:3], trainer_for(ranks)
    trainer.fit(module, {"a": loader(sizes, rank), "b": loader(sizes, rank)})
    if ranks:
        with pytest.raises(ValueError, match="Combined loaders run dry"):
            trainer_for(ranks).fit(
                module, {"a": loader(sizes, rank), "b": loader(sizes[::-1], rank)}
            )
    return outcome(trainer, module)


@pytest.mark.slow
def test_combined_loaders():
    assert_all_equal(run_ranks(3, combined, 3), combined(None, None))


def stopped(rank, sizes):
    return fit(
        rank, sizes, max_epochs=9, callbacks=[EarlyStopping("val", min_delta=10, patience=2)]
    )


@pytest.mark.slow
def test_early_stopping_with_an_empty_rank_0():
    expected = stopped(None, UNEVEN[2::-1])
    assert expected[2] == 9
    assert_all_equal(run_ranks(3, stopped, UNEVEN[2::-1]), expected)


@pytest.mark.slow_except("bf16-mixed")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true", "16-true"])
def test_each_precision(precision):
    options = {
        "kind": Float32,
        "net": {"dtype": torch.float32, "experts": 2},
        "precision": precision,
        "max_steps": 2,
    }
    state = run_ranks(2, functools.partial(fit, **options), UNEVEN[:2])[0][0]
    for name, expected in fit(None, UNEVEN[:2], **options)[0].items():
        assert_near(state[name], expected, 1e-5 if precision == "32-true" else 2**-5, name)


def overflowing(rank, ranks):
    class Overflowing(Float32):
        def loss(self, batch):
            return super().loss(batch) if ranks else add_aux_loss(self, super().loss(batch))

        def on_after_backward(self):
            if self.global_step == 0 and rank != 0:
                self.net.layers[0].experts.w_in.grad[0, 0, 0] = torch.inf

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), LR)

    scaler, module = (
        torch.amp.GradScaler("cpu", init_scale=256),
        Overflowing(dtype=torch.float32, experts=2),
    )
    trainer = trainer_for(ranks, plugins=MixedPrecision("16-mixed", "cpu", scaler), max_epochs=1)
    trainer.fit(module, loader(UNEVEN[:2], rank))
    assert scaler.get_scale() == 128
    assert all(
        torch.equal(module.net.dense.weight, w)
        for w in from_every_rank(module.net.dense.weight, None)
    )
    return outcome(trainer, module)[0]


def test_an_fp16_overflow_on_one_rank_skips_the_step_on_all():
    state = run_ranks(2, overflowing, 2)[0]
    for name, expected in overflowing(None, None).items():
        assert_near(state[name], expected, 2**-7, name)


def compiled(rank):
    module, trainer, data = Module(rank), trainer_for(2, max_epochs=1), loader(UNEVEN[:2], rank)
    trainer.fit(torch.compile(module, backend="aot_eager"), data, data)
    return outcome(trainer, module)


@pytest.mark.slow
def test_a_compiled_module():
    assert_all_equal(run_ranks(2, compiled, seconds=200), fit(None, UNEVEN[:2], max_epochs=1))


def with_batch_norm(rank):
    module = Module()
    module.net = nn.Sequential(nn.BatchNorm1d(DIM).double(), module.net)
    trainer_for(2, {"broadcast_buffers": False}).fit(module, loader([(4, 5, 6), (3,)], rank))
    return module.net[0].num_batches_tracked.item()


def test_a_filler_changes_no_buffer():
    assert run_ranks(2, with_batch_norm) == [6, 2]


class Impolite(Module):
    def training_step(self, batch):
        assert batch.abs().max() < 50
        return super().training_step(batch.add_(100) - 100)

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["net.dense.bias"]


def impolite(rank, folder, stream):
    trainer = trainer_for(2, max_epochs=1)
    trainer.fit(Impolite(), loader(UNEVEN[:2], rank, stream))
    trainer.save_checkpoint(folder / "saved.ckpt")
    saved = torch.load(folder / "saved.ckpt", weights_only=True)["state_dict"]
    assert Module().state_dict().keys() - saved.keys() == {"net.dense.bias"}


@pytest.mark.slow_except("False")
@pytest.mark.parametrize("stream", [False, True])
def test_a_module_may_change_its_batch_and_its_checkpoint(stream, tmp_path):
    run_ranks(2, impolite, tmp_path, stream)


class TwoLosses(Manual):
    """As in a GAN, the first backward pass does not reach the MoE layers."""

    def training_step(self, batch):
        y = self(batch)
        self.manual_backward((y.detach() * self.net.dense.bias).mean())
        self.manual_backward(self.loss_to_train(y.square().mean()))
        self.optimizers().step()
        self.optimizers().zero_grad()


@pytest.mark.slow
def test_the_auxiliary_loss_waits_for_the_backward_pass_that_reaches_it():
    options = {"accumulate_grad_batches": 1, "gradient_clip_val": None, "max_steps": 2}
    check(UNEVEN[:2], {"find_unused_parameters": True}, kind=TwoLosses, **options)


class Rounding(Module):
    """Its ranks' gradients differ in the last bits, as a GPU's atomic sums leave them."""

    def on_fit_start(self):
        self.net.dense.weight.register_hook(lambda grad: grad * (1 + 1e-15 * self.global_rank))


@pytest.mark.slow
def test_tensor_parallel_ranks_keep_equal_weights_when_their_gradients_round_differently():
    results = run_ranks(2, fit, UNEVEN[1:2], {"tensor_parallel": 2}, Rounding)
    assert_same(results[0][0], fit(None, UNEVEN[1:2])[0])


def with_a_large_weight(rank):
    module = Module()
    module.table = torch.nn.Parameter(torch.ones(2**23), requires_grad=False)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        trainer_for(2, max_steps=1).fit(module, loader(((4,), (3,)), rank))
    largest = max(event.nbytes() for event in profile.kineto_results.events())
    assert largest <= module.table.nbytes  # DDP broadcasts one copy.


@pytest.mark.slow
def test_looking_for_drift_makes_no_wide_copy_of_a_weight():
    run_ranks(2, with_a_large_weight)
