"""`.ci/gpu`, rehearsed on the CPU at toy sizes. This shows that it runs, and nothing of a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from moe_backends.triton import KernelTiles, Tiles
from tests.gpu.stages import results
from tests.gpu.stages.__main__ import STAGES, run_logged

ROOT = Path(__file__).parents[2]
SAMPLE = results.read(ROOT / "tests/samples/gpu-stage-v1.json")
TABLES = {"timings": {"limits", "qwen3", "qwen3 on reference"}, "training": {"lm"}}


def gpu(folder, *arguments):
    """As on a borrowed machine, which has no Hydra. That does not import without OmegaConf."""
    hide = "import sys; sys.modules.update(omegaconf=None, plotly=None)"
    (folder / "sitecustomize.py").write_text(hide)
    settings = {"PYTHON": sys.executable, "PYTHONPATH": str(folder)}
    settings["PYTEST_XDIST_AUTO_NUM_WORKERS"] = "1"  # Each worker imports torch.
    settings["PYTEST_ADDOPTS"] = "-p no:hydra_pytest"
    command = [ROOT / ".ci/gpu", "--output", "out", *arguments]
    return subprocess.run(
        command, cwd=folder, env=os.environ | settings, capture_output=True, text=True
    )


def outcomes(folder, stage):
    tests = results.read(folder / f"out/{stage}.json")["tests"]
    return {name.rpartition("::")[2]: test["outcome"] for name, test in tests.items()}


def tiles_in(output):
    source = output.partition("by_kernel=")[2].partition("\n),")[0] + ")"
    return eval(source, {"KernelTiles": KernelTiles, "Tiles": Tiles})


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_stage_passes(tmp_path):
    done = gpu(tmp_path, "--rehearse")
    assert done.returncode == 0, done.stdout + done.stderr
    for stage in STAGES:
        result = results.read(tmp_path / f"out/{stage}.json")
        assert result.keys() == SAMPLE.keys()
        assert (result["format_version"], result["status"]) == (SAMPLE["format_version"], "passed")
        assert result["tables"].keys() >= TABLES.get(stage, set())
        found = outcomes(tmp_path, stage)
        assert {found[name] for name in found if "liger" not in name} == {"passed"}
        log = (tmp_path / f"out/{stage}.log").read_text()
        assert " passed" in log
        assert log in done.stdout
    assert all(isinstance(tiles, Tiles) for tiles in tiles_in(done.stdout))


def test_the_sweep_prints_each_kernel_s_fastest_tiles():
    fast, slow = Tiles(64, 128, 64, 4, 3, 16), Tiles(128, 128, 64, 8, 3, 8)
    assert tiles_in(results.figures(SAMPLE)) == KernelTiles(fast, slow, slow, slow, slow)


SPOILS_THE_DEVICE = """
from tests.gpu.stages import machine

def assertion():
    raise RuntimeError("device-side assert triggered")

def test_first():
    machine.synchronize = assertion
    machine.synchronize()

def test_second():
    machine.synchronize()
"""


@pytest.mark.slow
def test_an_assertion_on_the_device_costs_one_test(tmp_path):
    (file := tmp_path / "spoiling.py").write_text(SPOILS_THE_DEVICE)
    done = gpu(tmp_path, file, "-k", "spoiling", "--rehearse", "--stages", "graphs")
    assert done.returncode == 1
    assert outcomes(tmp_path, "graphs") == {"test_first": "failed", "test_second": "passed"}
    assert "test_first RuntimeError: device-side assert triggered" in done.stdout


@pytest.mark.slow
def test_a_time_limit_costs_one_stage(tmp_path):
    (tmp_path / "stuck.py").write_text("import time; time.sleep(600)")
    stages = ["graphs", "tiles"]
    done = gpu(tmp_path, "-p", "stuck", "--rehearse", "--seconds", "1", "--stages", *stages)
    assert done.returncode == 1
    for stage in stages:
        assert results.read(tmp_path / f"out/{stage}.json")["status"] == "timed out"


def test_no_process_outlives_its_stage(tmp_path):
    """The orphan holds the pipe to the log, so the call would wait for it."""
    assert run_logged(["sh", "-c", "sleep 600 & echo left; exit 3"], tmp_path / "log", 60) == 3
    assert (tmp_path / "log").read_text() == "left\n"


@pytest.mark.slow
@pytest.mark.hardware
@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_says_so(tmp_path):
    done = gpu(tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith(".ci/gpu: torch sees no GPU")
