"""The signals that ask a run to save and stop."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from pathlib import Path

from moe_recipes.config import quoted

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def handling_stop_signals(handler: Callable[[int], object]) -> Iterator[None]:
    before = {number: signal.signal(number, lambda n, _: handler(n)) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def how_to_resume(folder: Path) -> str:
    overrides = f"{quoted('output_dir', folder)} {quoted('resume', folder)}"
    return f"to go on, run the same command with {overrides}"
