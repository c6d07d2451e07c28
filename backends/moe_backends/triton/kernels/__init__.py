"""The device code. A module loads when it is first named, so Triton stays optional.

Every kernel keeps these rules:
- Values are widened to fp32 on loading, and only a product's operands stay narrow.
- An output element has one writer and a fixed order of summation. There are no atomics.
- Indices are multiplied in int64 only, so a tensor may have more than 2³¹ elements.
- The grid has one dimension. An optional tensor is None, which removes its code.
"""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return importlib.import_module(f"{__name__}.{name}")
