"""Another package adds a backend: the one in the docs."""

import re
import sys
from pathlib import Path

import pytest
import torch

import moe_backends
from moe_backends import registry
from moe_backends.conformance.__main__ import main
from moe_integrations import MoE

PAGE = (Path(__file__).parents[2] / "docs" / "backends.md").read_text("utf-8")


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(source):
        table = re.search(r'\[project.entry-points."(.*)"\]\n(\w+) = "(.*)"', PAGE)
        (folder := tmp_path / "my_kernels-1.dist-info").mkdir()
        (folder / "METADATA").write_text("Name: my-kernels\nVersion: 1\n")
        (folder / "entry_points.txt").write_text("[{}]\n{} = {}\n".format(*table.groups()))
        (tmp_path / "my_kernels.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    monkeypatch.setattr(registry, "_backends", dict(registry._backends))
    registry._load_entry_points.cache_clear()
    registry.cached_select.cache_clear()
    yield install
    sys.modules.pop("my_kernels", None)
    registry.cached_select.cache_clear()


def documented():
    return re.search(r"```py\n(# my_kernels.py\n.*?)```", PAGE, re.S)[1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("right", [True, False])
def test_it_is_found_and_can_be_held_to_the_suite(install, right, monkeypatch, capsys):
    install(documented() if right else documented().replace("stable=True", "stable=True).roll(1"))
    assert moe_backends.select("cpu").name == MoE(4, 4, 4, backend="mine").backend
    monkeypatch.setattr(sys, "argv", ["", "mine", "--device", "cpu", "--dtypes", "bfloat16"])
    with pytest.raises(SystemExit) as stopped:
        main()
    assert stopped.value.code == (not right)
    assert ("FAILED  gating.top_k" in capsys.readouterr().out) == (not right)


def test_a_broken_package_stops_only_those_who_ask_for_it(install):
    install("import a_missing_module")
    with pytest.warns(UserWarning, match="Leaving out the backend 'mine'"):
        assert MoE(4, 4, 4)(torch.ones(4)).any()
    with pytest.raises(ValueError, match="'mine' cannot run.*a_missing_module"):
        moe_backends.select("cpu", "mine")
