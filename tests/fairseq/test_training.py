"""N ranks train the weights of one rank with --update-freq N. Each epoch ends in dummy batches."""

import functools
import os
import sys
from pathlib import Path

import pytest
import torch

from tests.fairseq.commands import (
    BIN,
    DENSE,
    MOE,
    assert_same_weights,
    launch,
    load,
    logged,
    run,
)

BACKENDS = ["pytorch_ddp", "legacy_ddp"]
OWN_FAIRSEQ = Path(sys.executable), Path(__file__).with_name("own_fairseq.py")
LOG_KEYS = [
    "loss",
    "gnorm",
    "bsz",
    "wpb",
    "entropy_gating",
    "overflow_expert2",
    "expert1_balance_top",
    "expert2_balance_bottom",
    "unused_expert1_count",
]


@pytest.mark.slow_except("2-4-pytorch_ddp-", "2-4-legacy_ddp---checkpoint-activations")
@pytest.mark.parametrize("recompute", ["", "--checkpoint-activations"])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("ranks", "experts"), [(2, 4), (4, 2)])
def test_ranks_equal_one_rank(trained, ranks, experts, backend, recompute):
    model = f"--moe-expert-count {experts}"
    expected, alone = trained(f"{model} --update-freq {ranks}")
    actual, together = trained(f"{model} --ddp-backend {backend} {recompute}", ranks)
    assert logged(alone, "train")["clip"] > 0
    assert_same_weights(actual, expected)
    for kind, keys in (("train", LOG_KEYS), ("valid", ["loss", "moe_gate_loss"])):
        ours, theirs = ({k: logged(one, kind)[k] for k in keys} for one in (together, alone))
        assert ours == pytest.approx(theirs, abs=2e-3)


@pytest.mark.slow
def test_the_command_starts_cpu_ranks_itself(trained, pairs, tmp_path):
    flags = "--distributed-world-size 2 --num-workers 1 --save-dir"
    output = launch(BIN / "fairseq-train", pairs, MOE, flags, tmp_path / "Tom's runs")
    assert "training on 2 devices" in output
    assert_same_weights(tmp_path / "Tom's runs", trained("--moe-expert-count 4 --update-freq 2")[0])


@pytest.mark.slow_except("--moe-expert-parallel 1")
@pytest.mark.parametrize(
    "layout",
    [
        "--ddp-backend legacy_ddp",
        "--moe-expert-parallel 1",
        "--moe-expert-slices 2 --moe-chunks 2",
    ],
)
def test_a_dummy_after_a_real_batch_loses_nothing(trained, layout):
    drops = "--moe-capacity-factor 0.6 --moe-batch-prioritized-routing"
    expected, alone = trained(f"{drops} --update-freq 4")
    actual, together = trained(f"{drops} --update-freq 2 {layout}", 2)
    assert_same_weights(actual, expected)
    assert logged(together, "train")["bsz"] == 15
    overflows = [logged(output, "train")["overflow_expert2"] for output in (alone, together)]
    assert overflows[0] > 10
    assert overflows[1] == pytest.approx(overflows[0], abs=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [("--fp16", 1e-3), ("--memory-efficient-fp16", 1e-3), ("--bf16", 8e-3)],
)
def test_half_precision_equals_one_rank_to_a_rounding(trained, backend, precision, tolerance):
    """One step of a model with no choice and no ReLU, which a rounding could flip."""
    flags = f"{precision} --fp16-init-scale 4 --moe-expert-count 2 --max-update 1 --lr 2"
    flags += " --activation-fn gelu"
    if "memory" in precision:  # Of the optimizers that it allows, this one is plain SGD.
        flags += " --optimizer nag --momentum 0"
    expected, alone = trained(f"{flags} --update-freq 4")
    actual, together = trained(f"{flags} --ddp-backend {backend}", 4)
    assert_same_weights(actual, expected, tolerance)
    norm = logged(alone, "train")["gnorm"]
    assert logged(together, "train")["gnorm"] == pytest.approx(norm, rel=tolerance)


def _overflow_once_in_the_last_ranks_experts():
    from fairseq.trainer import Trainer

    stock, calls = Trainer.clip_grad_norm, []

    def clip(trainer, norm):
        if not calls and trainer.data_parallel_rank == trainer.data_parallel_world_size - 1:
            trainer.get_model().decoder.layers[1].moe_layer.experts.w_in.grad[0, 0, 0] = torch.inf
        calls.append(norm)
        return stock(trainer, norm)

    Trainer.clip_grad_norm = clip


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["--fp16", "--memory-efficient-fp16"])
def test_an_overflow_in_one_ranks_experts_skips_the_step_on_all(pairs, tmp_path, precision):
    flags = f"{precision} --fp16-init-scale 4 --optimizer adam --lr 1e-3 --save-dir"
    fault = _overflow_once_in_the_last_ranks_experts
    figures = logged(run("train", pairs, MOE, flags, tmp_path, ranks=2, before=fault), "train")
    assert (figures["num_updates"], figures["loss_scale"]) == (7, 2)
    assert load(tmp_path)["model"]["decoder.layers.1.moe_layer.experts.w_in"].isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["", "--moe-expert-parallel 1"])
def test_sqrt_world_size_scales_only_the_experts_step(trained, layout):
    step = f"--max-update 1 --clip-norm 0 {layout}"
    start, plain, rooted = (
        load(trained(f"{step} {flags}", 2)[0])["model"]
        for flags in ("--lr 1e-30", "", "--moe-normalize-expert-grad sqrt_world_size")
    )
    for name in (name for name in start if "layers.1" in name):
        factor = 2**0.5 if ".experts." in name else 1
        expected = start[name] + factor * (plain[name] - start[name])
        torch.testing.assert_close(rooted[name], expected, atol=1e-6, rtol=0)


def _record_router_inputs(folder):
    from moe_integrations.fairseq.layer import MoELayer

    def record(module, arguments):
        if hasattr(module, "moe_layer"):
            torch.save(module.moe_layer.router.weight.data, folder / f"weight{os.getpid()}")

    def forward(layer, x, padding):
        real = x.transpose(0, 1).flatten(0, 1) if padding is None else x.transpose(0, 1)[~padding]
        torch.save(real.data, folder / f"tokens{os.getpid()}")
        return stock(layer, x, padding)

    stock, MoELayer.forward = MoELayer.forward, forward
    torch.nn.modules.module.register_module_forward_pre_hook(record)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, "--criterion cross_entropy"),
        (2, "--criterion moe_cross_entropy --ddp-backend legacy_ddp"),
        (2, "--criterion label_smoothed_cross_entropy --checkpoint-activations"),
        (2, "--criterion moe_label_smoothed_cross_entropy --sentence-avg"),
        (2, "--moe-gate-loss-transform neg_log"),
    ],
)
def test_the_auxiliary_loss_reaches_the_router_once(trained, pairs, tmp_path, ranks, flags):
    flags += " --decoder-moe-freq 2 --max-update 1 --clip-norm 0 --disable-validation"
    record = functools.partial(_record_router_inputs, tmp_path)
    weighted = "--moe-gate-loss-wt 0.3 --save-dir"
    output = run("train", pairs, MOE, flags, weighted, tmp_path, ranks=ranks, before=record)

    x = torch.cat([torch.load(file) for file in tmp_path.glob("tokens*")]).double()
    weight = torch.load(next(tmp_path.glob("weight*"))).double().requires_grad_()
    probs = (x @ weight.T).softmax(1)
    shares = probs.topk(2).indices.flatten().bincount(minlength=4) / (2 * len(x))
    balance = 4 * (shares * probs.mean(0)).sum()
    balance = -balance.log() if "neg_log" in flags else balance
    balance.backward()

    name = "decoder.layers.1.moe_layer.router.weight"
    moved = load(tmp_path)["model"][name] - load(trained(flags, ranks)[0])["model"][name]
    assert moved.abs().max() > 1e-3
    torch.testing.assert_close(moved.double(), -0.5 * 0.3 * weight.grad, atol=1e-6, rtol=0)
    figures = logged(output, "train")
    assert figures["moe_gate_loss"] == pytest.approx(balance.item(), abs=1e-4)
    if "--criterion moe_" in flags:
        added = 0.3 * balance.item() / torch.tensor(2.0).log().item()
        assert figures["loss"] - figures["inner_loss"] == pytest.approx(added, abs=2e-3)


@pytest.mark.slow
def test_eval_bleu_finishes_on_uneven_ranks_with_the_bleu_of_one(trained, pairs):
    flags = (
        "--optimizer adam --lr 1e-2 --max-epoch 4 --validate-interval 4 --save-interval 4 "
        "--eval-bleu --eval-bleu-args '{\"max_len_b\": 12}' --best-checkpoint-metric bleu "
        "--maximize-best-checkpoint-metric"
    )
    folder, output = trained(flags, 2)
    best = "--path", folder / "checkpoint_best.pt", "--batch-size 4 --log-format json"
    best += ("--task translation --required-batch-size-multiple 1",)
    # The same weights, since over many steps Adam turns a rounding into another translation.
    alone, together = (logged(run("validate", pairs, *best, ranks=n), "valid") for n in (1, 2))
    for figures in (logged(output, "valid"), together):
        assert figures["bleu"] == alone["bleu"] > 0
        assert figures["loss"] == pytest.approx(alone["loss"], abs=2e-3)


@pytest.mark.slow
def test_ranks_with_no_data_at_all_finish(trained):
    flags = "--batch-size 64 --max-epoch 2 --eval-bleu --eval-bleu-args '{\"max_len_b\": 3}'"
    alone, together = (logged(trained(flags, ranks)[1], "valid") for ranks in (1, 4))
    assert together["loss"] == pytest.approx(alone["loss"], abs=2e-3)


def _fail_on_rank(rank, error):
    from fairseq.tasks import FairseqTask

    def step(*args, **kwargs):
        raise error

    if os.environ["RANK"] == str(rank):
        FairseqTask.train_step = step


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "error"), [(1, RuntimeError("out of memory")), (0, KeyError())])
def test_a_failure_on_one_rank_ends_all(pairs, tmp_path, rank, error):
    fault = functools.partial(_fail_on_rank, rank, error)
    run("train", pairs, MOE, "--save-dir", tmp_path, ranks=2, before=fault, fails=True)
    assert (tmp_path / "crash.pt").exists() == (rank == 0)


@pytest.mark.slow
def test_a_dense_model_trains_as_without_our_patches(pairs, tmp_path):
    flags = f"{DENSE} --dropout 0.1 --update-freq 2 --ddp-backend legacy_ddp --store-ema"
    flags += " --distributed-backend gloo --save-dir"
    launch(*OWN_FAIRSEQ, pairs, flags, tmp_path / "stock", ranks=2, MOE_FAIRSEQ_HOOK="0")
    run("train", pairs, flags, tmp_path / "ours", ranks=2)
    assert_same_weights(tmp_path / "ours", tmp_path / "stock", tolerance=0)
    assert (
        load(tmp_path / "ours")["extra_state"].keys()
        == load(tmp_path / "stock")["extra_state"].keys()
    )


@pytest.mark.slow
def test_user_dir_works_with_ones_own_fairseq(trained, pairs, tmp_path):
    folder = Path(launch(BIN / "moe", "setup fairseq --path user-dir").strip())
    flags = "--user-dir", folder, "--save-dir", tmp_path
    launch(*OWN_FAIRSEQ, pairs, MOE, *flags, ranks=2, MOE_FAIRSEQ_HOOK="0")
    assert_same_weights(tmp_path, trained("--moe-expert-count 4 --update-freq 2")[0])
