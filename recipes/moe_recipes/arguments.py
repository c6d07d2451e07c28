"""Types of command-line arguments."""

import argparse
import os
from pathlib import Path
from typing import Any

# As in `moe_backends.quantized`, which imports torch, and so would slow `--help` down.
QUANTIZED_FORMATS = ("int8", "fp8", "int4", "mxfp4", "nf4")


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer above 0")
    return int(text)


def with_home(value: Any) -> Any:
    """An argument, with `~` expanded if it is a Path or a list of them."""
    if isinstance(value, list):
        return [with_home(item) for item in value]
    return Path(os.path.expanduser(value)) if isinstance(value, Path) else value
