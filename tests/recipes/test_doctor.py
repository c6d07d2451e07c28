"""`moe doctor`, with the CPU for a device."""

import re

import pytest
import torch

import moe_backends
from moe_backends import conformance
from moe_recipes import cli
from moe_recipes.bench import compare
from moe_recipes.bench.shapes import SHAPES, Shape

SHAPE = Shape(64, 32, 16, 4, 2, "swiglu")


@pytest.fixture(autouse=True)
def _small_and_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    monkeypatch.setattr(compare, "warm_allocator", lambda: False)
    monkeypatch.setitem(SHAPES, "fine", SHAPE)
    monkeypatch.setitem(SHAPES, "decode", SHAPE._replace(activation="relu", training=False))


@pytest.mark.slow
def test_the_report_has_versions_backends_the_suite_and_the_benchmark(capsys):
    cli.main(["doctor"])
    report, count = capsys.readouterr().out, len(conformance.checks())
    assert f"torch {torch.__version__}" in report
    assert re.search(r"rocm +unusable +it runs on cuda devices", report)
    assert f"{count} of {count} checks passed" in report
    assert re.search(r"\ndecode, bfloat16, inference\n +ours +\d", report)


def test_a_failure_is_reported_and_the_rest_goes_on(monkeypatch, capsys):
    monkeypatch.setattr(type(moe_backends.select("cpu")), "seats", lambda _, ids, __: ids)
    with pytest.raises(SystemExit, match="a backend failed"):
        cli.main(["doctor"])
    assert re.search(r"FAILED dispatch.seats: .*wrong seats.*\nfine", capsys.readouterr().out, re.S)
