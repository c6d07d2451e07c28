"""The 1-bit optimizers as --optimizer choices."""

import shutil

import pytest

from tests.fairseq.commands import MOE, assert_same_weights, logged, run

ADAM = "--lr 1e-2 --adam-eps 1e-3 --moe-expert-count 2"  # A large eps lets a wrong scale show.


def test_the_warm_up_on_replicas_equals_one_rank(trained):
    flags = f"{ADAM} --optimizer onebit_adam"
    assert_same_weights(trained(flags, 4)[0], trained(f"{flags} --update-freq 4")[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--optimizer onebit_adam --freeze-step 2 --moe-expert-parallel 1",
        "--optimizer onebit_lamb --freeze-step 2 --factor-max 1",
        "--optimizer zero_one_adam --var-freeze-step 2 --local-step-scaler 1 --moe-freq 0",
    ],
)
def test_a_compressed_run_resumes_exactly(trained, pairs, tmp_path, flags):
    flags = f"{ADAM} {flags}"
    shutil.copytree(trained(f"{flags} --max-update 4", 2)[0], tmp_path, dirs_exist_ok=True)
    run("train", pairs, MOE, flags, "--save-dir", tmp_path, ranks=2)
    assert_same_weights(tmp_path, trained(flags, 2)[0], tolerance=0)


@pytest.mark.slow
def test_it_learns_in_fp16(trained):
    flags = f"{ADAM} --optimizer onebit_adam --freeze-step 3 --fp16 --fp16-init-scale 4"
    early, late = (trained(f"{flags} --max-update {steps}", 2)[1] for steps in (3, 8))
    assert logged(late, "valid")["loss"] < logged(early, "valid")["loss"]
