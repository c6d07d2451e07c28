"""`python -m moe_backends.conformance NAME`: exits with 1 if a check fails."""

import argparse
import sys

import torch

import moe_backends
from moe_backends.conformance.suite import DTYPES, run


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m moe_backends.conformance")
    parser.add_argument("backend", choices=moe_backends.registered())
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    parser.add_argument("--device", default=accelerator or "cpu")
    names = [str(dtype).removeprefix("torch.") for dtype in DTYPES]
    parser.add_argument("--dtypes", nargs="+", choices=names, default=names)
    options = parser.parse_args()
    try:
        moe_backends.select(options.device, options.backend)
    except (ValueError, RuntimeError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")

    dtypes = [getattr(torch, name) for name in options.dtypes]
    failed = passed = 0
    for name, failure in run(moe_backends.registered()[options.backend], options.device, dtypes):
        failed, passed = failed + bool(failure), passed + (not failure)
        print(f"FAILED  {name}: {failure}" if failure else f"passed  {name}", flush=True)
    print(f"{passed} passed, {failed} failed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
