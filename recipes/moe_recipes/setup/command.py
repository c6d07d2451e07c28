"""The command. It imports neither torch nor fairseq."""

import os
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from moe_recipes.setup import hook

_HOOK = "_moe_fairseq_hook"
_WE_INSTALLED = "# `moe setup fairseq` installed fairseq, so `--undo` removes it.\n"
_NEEDS = ("bitarray", "regex", "sacrebleu", "sentencepiece")
_FOLDERS = {
    "user-dir": ("moe_integrations", "fairseq/user_dir/moe_fairseq"),
    "configs": ("moe_configs", "fairseq"),
}


def add_setup(commands: Any) -> None:
    parser = commands.add_parser("setup", help="make the stock fairseq commands work, with MoEs")
    parser.add_argument("what", choices=["fairseq"])
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--undo", action="store_true", help="remove what this has installed")
    instead.add_argument("--path", choices=_FOLDERS, help="only print where that folder is")
    parser.set_defaults(run=_run)


def _run(what: str, undo: bool, path: str | None) -> None:
    if path:
        package, folder = _FOLDERS[path]
        print(Path(getattr(find_spec(package), "origin", "")).parent / folder)
    elif undo:
        _undo()
    else:
        _install()


def require_fairseq() -> None:
    if _fairseq_version() is None or _HOOK not in sys.modules:
        raise ValueError(
            "fairseq is not set up: pip install 'moe-integrations[fairseq]' && moe setup fairseq"
        )


def _install() -> None:
    if (version := _fairseq_version()) not in (None, hook.VERSION):
        raise ValueError(
            f"fairseq {version} is installed, and this sets up {hook.VERSION}; uninstall it, or "
            'give it --user-dir "$(moe setup fairseq --path user-dir)"'
        )
    if missing := [name for name in _NEEDS if find_spec(name) is None]:
        raise ValueError(f"{missing[0]} is missing; run pip install 'moe-integrations[fairseq]'")
    ours = version is None or _we_installed_fairseq()
    if version is None:
        _require_compiler()
        print(f"Building fairseq {hook.VERSION}, which takes about a minute.", flush=True)
        _pip("install", "--no-deps", f"fairseq=={hook.VERSION}")  # It asks for a Hydra of 2020.
    _site().mkdir(parents=True, exist_ok=True)
    shutil.copyfile(hook.__file__, _site() / f"{_HOOK}.py")
    start = f"{_WE_INSTALLED * ours}import {_HOOK}; {_HOOK}.install()\n"
    (_site() / f"{_HOOK}.pth").write_text(start)
    print("The fairseq commands now know --arch transformer_moe and transformer_lm_moe.")


def _undo() -> None:
    if _we_installed_fairseq() and _fairseq_version() == hook.VERSION:
        _pip("uninstall", "--yes", "fairseq")
        print("Removed fairseq.")
    for suffix in ("pth", "py"):
        (_site() / f"{_HOOK}.{suffix}").unlink(missing_ok=True)
    print("Python starts with no hook for fairseq.")


def _site() -> Path:
    """Where pip installs."""
    shared = sysconfig.get_path("purelib")
    return Path(shared if os.access(shared, os.W_OK) else site.getusersitepackages())


def _we_installed_fairseq() -> bool:
    start = _site() / f"{_HOOK}.pth"
    return start.exists() and _WE_INSTALLED in start.read_text()


def _fairseq_version() -> str | None:
    return next((found.version for found in metadata.distributions(name="fairseq")), None)


def _require_compiler() -> None:
    compiler = shlex.split(os.environ.get("CXX") or sysconfig.get_config_var("CXX") or "c++")[0]
    if shutil.which(compiler) is None:
        raise ValueError(f"building fairseq needs a C++ compiler, and there is no {compiler!r}")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise ValueError("building fairseq needs Python's headers; Debian has them in python3-dev")


def _pip(*arguments: str) -> None:
    command = [sys.executable, "-m", "pip", *arguments]
    if subprocess.run(command, capture_output=True).returncode:
        raise ValueError(f"pip failed; to see why, run {shlex.join(command)}")
