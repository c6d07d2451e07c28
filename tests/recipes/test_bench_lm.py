"""`moe bench --lm`."""

import os

import pytest
import torch

from moe_recipes.train import compose_recipe
from tests.ranks import _context
from tests.recipes.runs import TINY

pytestmark = pytest.mark.slow

lm = pytest.importorskip("moe_recipes.bench.lm")

NAMES = ("ours, sharded", "ours, replicated", "transformers", "dense")


def compare_tiny_models(text, folder):
    os.environ.update(XDG_CACHE_HOME=str(folder), OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    os.dup2(os.open(folder / "output", os.O_WRONLY | os.O_CREAT), 1)
    sizes = [*TINY, "model.num_experts=4", "optimizer.warmup_steps=0", "optimizer.lr=0.05"]
    lm.compose_recipe = lambda overrides: compose_recipe([*sizes, *overrides])
    lm.compare(text, steps=3, backend="auto")


def test_transformers_block_learns_as_ours_does(text, tmp_path):
    (process := _context.Process(target=compare_tiny_models, args=(text, tmp_path))).start()
    process.join(200)
    process.kill()
    assert process.exitcode == 0
    lines = (tmp_path / "output").read_text().splitlines()
    rows = [line.strip().rsplit(maxsplit=5) for line in lines if line.strip().startswith(NAMES)]
    assert tuple(row[0] for row in rows) == NAMES
    sharded, replicated, theirs, dense = ((row[1], float(row[2])) for row in rows)
    assert sharded == replicated == (theirs[0], pytest.approx(theirs[1], abs=2e-3))
    assert dense[0] < sharded[0]
