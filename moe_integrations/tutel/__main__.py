"""`python -m moe_integrations.tutel [-m] PROGRAM [ARGUMENTS]` runs a Tutel program unedited."""

import runpy
import sys
from pathlib import Path

from moe_integrations.tutel.alias import install


def main() -> None:
    as_module = sys.argv[1:2] == ["-m"]
    sys.argv = sys.argv[1 + as_module :]
    if not sys.argv:
        sys.exit("usage: python -m moe_integrations.tutel [-m] PROGRAM [ARGUMENTS]")
    install()
    if as_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
