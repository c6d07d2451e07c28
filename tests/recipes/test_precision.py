"""The precision that a run takes. With a stand-in GPU, a run ends where its Trainer is made."""

from unittest import mock

import pytest
import torch

from moe_recipes.train import compose_recipe
from moe_recipes.training import run
from tests.ranks import run_ranks
from tests.recipes.runs import SAMPLES, TINY, moe_train

RELEASED = f"resume={SAMPLES / 'lm-v1.ckpt'}"
# The device, how many of the two ranks have bf16, the overrides, and the right precision.
CASES = [
    ("cuda", 2, [], "bf16-mixed"),
    ("xpu", 2, [], "bf16-mixed"),
    ("cpu", 2, [], "32-true"),
    ("cuda", 2, ["accelerator.precision=32-true"], "32-true"),
    ("cuda", 0, ["accelerator.precision=16-mixed"], "16-mixed"),
    ("cuda", 0, ["accelerator=cuda"], "32-true"),
    ("xpu", 0, ["accelerator=xpu"], "32-true"),
    ("cuda", 1, [], "32-true"),
    ("cuda", 2, [RELEASED], "32-true"),
    ("cuda", 2, [RELEASED, "accelerator.precision=bf16-mixed"], "bf16-mixed"),
]


def precision_on(device, has_bf16, overrides):
    def is_bf16_supported(including_emulation=True):
        return has_bf16 or including_emulation

    join_ranks = run.join_ranks
    with (
        mock.patch.object(torch.cuda, "is_bf16_supported", is_bf16_supported),
        mock.patch.object(torch.xpu, "is_bf16_supported", is_bf16_supported),
        mock.patch.object(run, "choose_device", return_value=device),
        mock.patch.object(run, "join_ranks", side_effect=lambda _: join_ranks("cpu")),
        mock.patch.object(run, "moe_backends"),
        mock.patch.object(run.pl, "Trainer", side_effect=NotImplementedError) as trainer,
        pytest.raises(NotImplementedError),
    ):
        compose_recipe(overrides).run()
    return trainer.call_args.kwargs["precision"]


def precisions(rank, folder):
    common = [*TINY, "logger=none", f"output_dir={folder}"]
    return [precision_on(device, rank < able, common + more) for device, able, more, _ in CASES]


@pytest.mark.slow
def test_a_gpu_trains_in_bf16_unless_it_cannot_or_the_run_has_a_precision(tmp_path):
    assert run_ranks(2, precisions, tmp_path) == [[case[-1] for case in CASES]] * 2


@pytest.mark.slow
def test_a_run_in_fp32_goes_on_in_bf16_and_then_stays_there(tmp_path):
    options = [*TINY, "data.val_tokens=512", "logger=none", "trainer.devices=1"]
    moe_train(
        tmp_path, *options, RELEASED, "trainer.max_steps=201", "accelerator.precision=bf16-mixed"
    )
    summary = moe_train(tmp_path, *options, f"resume={tmp_path}", "trainer.max_steps=202")
    assert summary["config"]["accelerator"]["precision"] == "bf16-mixed"
    assert summary["val_loss"] < 4  # An untrained model has ln 256 = 5.5.
