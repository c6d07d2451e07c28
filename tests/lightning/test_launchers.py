"""A real script under each launcher."""

import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from tests.lightning.modules import UNEVEN, fit
from tests.models import assert_same
from tests.ranks import free_port

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("script.py")


def run(folder, *arguments, launcher=()):
    environment = os.environ | {"PYTHONPATH": str(SCRIPT.parents[2]), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *launcher, SCRIPT, *arguments, f"folder={folder}"]
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=200
    )


@pytest.mark.parametrize("how", ["spawn", "fork", "torchrun", "multirun"])
def test_gives_the_weights_of_one_process(how, tmp_path):
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    arguments = {"torchrun": [], "multirun": ["--multirun", "seed=1,0"]}.get(how, [f"start={how}"])
    done = run(tmp_path, *arguments, launcher=torchrun if how == "torchrun" else ())
    assert done.returncode == 0, done.stderr
    assert_same(dict(torch.load(tmp_path / "0.pt", weights_only=True)), fit(None, UNEVEN[:2])[0])


def test_an_exception_on_rank_1_ends_the_job_and_leaves_no_process(tmp_path):
    done = run(tmp_path, "fail=true")
    assert done.returncode != 0
    assert "a bug of the user's" in done.stderr
    pids = set(map(int, re.findall(r"process (\d+)", done.stdout)))
    assert len(pids) == 2
    running = [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]
    assert all(p.status() == psutil.STATUS_ZOMBIE for p in psutil.wait_procs(running, timeout=5)[1])
