"""The scripts in examples/, on ranks with torchrun's variables."""

import contextlib
import io
import os
import re
import runpy
from pathlib import Path

import pytest

from tests.ranks import run_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_script(_, name, folder):
    os.chdir(folder)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return {int(n): float(x) for n, x in re.findall(r"step (\d+): loss (.*)", output.getvalue())}


def losses(ranks, name, folder):
    folder.mkdir(exist_ok=True)
    return run_ranks(ranks, run_script, name, folder)[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddp.py", "fsdp.py"])
def test_two_ranks_learn_as_one_process_does(name, tmp_path):
    two = losses(2, name, tmp_path / "two")
    assert two[40] < two[1] / 10
    assert two == pytest.approx(losses(1, name, tmp_path / "one"), abs=2e-4)
    if name == "fsdp.py":
        resumed = losses(1, name, tmp_path / "two")
        assert list(resumed) == [60, 80]
        assert resumed[60] < two[40]
