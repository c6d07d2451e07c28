"""Makes `import fairseq` work, and brings the MoE architectures of moe-integrations with it.

`moe setup fairseq` copies this file to site-packages, and `--undo` removes it. Python imports it
at every start, so it imports nothing until fairseq is asked for. It does nothing if
moe-integrations is gone, or if MOE_FAIRSEQ_HOOK=0.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any

VERSION = "0.12.2"


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "fairseq" or os.environ.get("MOE_FAIRSEQ_HOOK") == "0":
            return None
        from importlib.util import find_spec

        others = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, others), None)
        if spec is None or spec.loader is None or find_spec("moe_integrations") is None:
            return None
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: _import(module, execute)
        return spec


def _import(fairseq: Any, execute: Callable[[Any], None]) -> None:
    import dataclasses

    stock: Any = dataclasses.dataclass

    def dataclass(cls: Any = None, /, **options: Any) -> Any:
        """From Python 3.11 a field's default must be hashable, and fairseq's are its configs."""
        if cls is None:
            return lambda cls: dataclass(cls, **options)
        cls = stock(cls, **options)
        if cls.__module__.startswith("fairseq.") and cls.__hash__ is None:
            cls.__hash__ = object.__hash__
        return cls

    dataclasses.dataclass = dataclass
    try:
        execute(fairseq)
    finally:
        dataclasses.dataclass = stock
    if (found := fairseq.__version__) == VERSION:
        import moe_integrations.fairseq  # noqa: F401
    else:
        print(f"fairseq is {found}, not {VERSION}, so it has no MoE architectures", file=sys.stderr)


def install() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
