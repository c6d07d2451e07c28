"""`moe doctor`: which backends work here, whether they are right, and how fast they are."""

import platform
import sys
from collections.abc import Iterator
from importlib import metadata
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

_PACKAGES = ("moe-integrations", "torch", "triton", "transformers", "intel-extension-for-pytorch")


def add_doctor(commands: Any) -> None:
    parser = commands.add_parser("doctor", help="test and time the backends, for a bug report")
    parser.add_argument("--quick", action="store_true", help="only list the backends")
    parser.set_defaults(run=_run)


def _run(quick: bool) -> None:
    import torch  # Here, so that `moe --help` is quick.

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    print(*_versions(), sep="\n")
    print(*(_hardware(accelerator) if accelerator else ["torch sees no GPU."]), sep="\n")
    for device in filter(None, (torch.device("cpu"), accelerator)):
        print(f"\nBackends on {device.type}:", *_backends(device), sep="\n  ")
    if not quick and not examine(accelerator or torch.device("cpu")):
        sys.exit("moe: a backend failed; please send this report with a bug report")


def _versions() -> Iterator[str]:
    installed = (found for name in _PACKAGES for found in metadata.distributions(name=name))
    yield ", ".join(dict.fromkeys(f"{found.name} {found.version}" for found in installed))
    yield f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"


def _hardware(device: "torch.device") -> Iterator[str]:
    import torch

    yield ", ".join(
        f"{name} {version}"
        for name in ("cuda", "hip", "xpu")
        if (version := getattr(torch.version, name))
    )
    if device.type in ("cuda", "xpu"):
        module = torch.get_device_module(device)
        for index in range(module.device_count()):
            yield f"{device.type}:{index} is {module.get_device_name(index)}"


def _backends(device: "torch.device") -> Iterator[str]:
    import moe_backends

    in_use = moe_backends.select(device).name
    for name, backend in moe_backends.registered().items():
        reason = backend.unavailable_reason(device)
        state = "in use" if name == in_use else "unusable" if reason else "usable"
        yield f"{name:<16} {state:<9} {reason or backend.describe()}"


def examine(device: "torch.device") -> bool:
    """Prints the conformance suite and the benchmark. False if something failed."""
    import torch

    import moe_backends
    from moe_backends import conformance
    from moe_recipes.bench.compare import QUICK_PEERS, Comparison
    from moe_recipes.bench.shapes import SHAPES

    in_use, backends, healthy = moe_backends.select(device).name, moe_backends.registered(), True
    for name in (name for name in (in_use, f"{in_use}-triton") if name in backends):
        print(f"\nConformance of {name} on {device.type}:", flush=True)
        outcomes = []
        for check, failure in conformance.run(backends[name], device):
            outcomes.append(failure is None)
            if failure:
                print(f"  FAILED {check}: {failure[:500]}", flush=True)
        print(f"  {sum(outcomes)} of {len(outcomes)} checks passed\n\nBenchmark of ", end="")
        healthy &= all(outcomes)
        shapes, rounds = (["fine", "decode"], 3) if device.type == "cpu" else (list(SHAPES), 20)
        try:
            threads = [torch.get_num_threads()]
            Comparison(shapes, ["bfloat16"], rounds, name, threads, peers=QUICK_PEERS).run()
        except Exception as error:  # The report is most needed when something is broken.
            print(f"  FAILED {type(error).__name__}: {error}")
            healthy = False
    return healthy
