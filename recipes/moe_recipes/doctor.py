"""`moe doctor`: which backends work here, and why the others don't."""

import platform
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any


def add_doctor(commands: Any) -> None:
    def run() -> None:
        print("\n".join(report()))

    parser = commands.add_parser(
        "doctor", help="say which backends work here, and why others don't"
    )
    parser.set_defaults(run=run)


def report() -> Iterator[str]:
    import torch  # Here, so that `moe --help` is quick.

    import moe_backends

    yield f"moe-integrations {version('moe-integrations')}, torch {torch.__version__}"
    yield f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    for device in filter(None, (torch.device("cpu"), accelerator)):
        backends = moe_backends.registered().values()
        reasons = {backend: backend.unavailable_reason(device) for backend in backends}
        in_use = next(backend for backend, reason in reasons.items() if reason is None)
        yield f"\nBackends on {device.type}:"
        for backend, reason in reasons.items():
            state = "in use" if backend is in_use else "unusable" if reason else "usable"
            yield f"  {backend.name:<16} {state:<9} {reason or backend.describe()}"
    if accelerator is None:
        yield "\ntorch sees no GPU."
