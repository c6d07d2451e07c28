"""`moe setup fairseq`, on a site folder and a pip of the test's own."""

import subprocess
import sys

import pytest

from moe_recipes import cli
from moe_recipes.setup import command


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Has fairseq's version under "version", and pip's calls under "pip"."""
    state = {"version": None, "pip": []}

    def pip(*arguments):
        state["pip"].append(arguments)
        state["version"] = "0.12.2" if arguments[0] == "install" else None

    monkeypatch.setattr(command, "_site", lambda: tmp_path)
    monkeypatch.setattr(command, "_pip", pip)
    monkeypatch.setattr(command, "_fairseq_version", lambda: state["version"])
    monkeypatch.setattr(command, "_NEEDS", ())
    return state


def python_with(site, code):
    """A Python that has nothing but its standard library and `site`."""
    start = "import site, sys; before = set(sys.modules); site.addsitedir(sys.argv[1]); "
    arguments = [sys.executable, "-I", "-S", "-B", "-c", start + code, site]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


@pytest.mark.parametrize("had", [None, "0.12.2"])
def test_it_can_be_repeated_and_undone(machine, tmp_path, had):
    machine["version"] = had
    for undo in ([], [], ["--undo"], ["--undo"]):
        cli.main(["setup", "fairseq", *undo])
        assert len(list(tmp_path.iterdir())) == (0 if undo else 2)
    calls = [("install", "--no-deps", "fairseq==0.12.2"), ("uninstall", "--yes", "fairseq")]
    assert machine == {"version": had, "pip": [] if had else calls}


def test_the_hook_is_one_module_and_is_harmless_without_us(machine, tmp_path):
    cli.main(["setup", "fairseq"])
    added = "print({name.split('.')[0] for name in sys.modules} - before - sys.stdlib_module_names)"
    assert python_with(tmp_path, added) == "{'_moe_fairseq_hook'}\n"
    (tmp_path / "fairseq.py").write_text("__version__ = '0.12.2'")
    assert python_with(tmp_path, "import fairseq") == ""


def test_the_hook_leaves_another_version_alone(machine, tmp_path):
    cli.main(["setup", "fairseq"])
    (tmp_path / "fairseq.py").write_text("__version__ = '0.10.0'")
    (tmp_path / "moe_integrations.py").write_text("raise AssertionError")
    assert python_with(tmp_path, "import fairseq").startswith("fairseq is 0.10.0, not 0.12.2")


def test_another_version_or_no_compiler_gets_one_line(machine, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "/no/compiler")
    with pytest.raises(SystemExit, match=r"^moe: building fairseq needs a C\+\+ compiler.*$"):
        cli.main(["setup", "fairseq"])
    machine["version"] = "0.10.0"
    with pytest.raises(SystemExit, match=r"^moe: fairseq 0.10.0 is installed.*--user-dir.*$"):
        cli.main(["setup", "fairseq"])
    assert machine["pip"] == list(tmp_path.iterdir()) == []
