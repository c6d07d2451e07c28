"""`python -m moe_integrations.tutel [-m] PROGRAM [ARGUMENTS]` runs a Tutel program unedited."""

import re
import runpy
import sys
from pathlib import Path

from moe_integrations.tutel.alias import install


def main() -> None:
    words = sys.argv[1:]
    # torch.distributed.launch puts this first, and means it for the program.
    rank = [words.pop(0)] if words and re.match("--local[-_]rank=", words[0]) else []
    as_module = words[:1] == ["-m"]
    if not (words := words[as_module:]):
        sys.exit("usage: python -m moe_integrations.tutel [-m] PROGRAM [ARGUMENTS]")
    sys.argv = [words[0], *rank, *words[1:]]
    if not as_module:
        sys.path[0] = str(Path(words[0]).resolve().parent)
    install()
    if as_module:
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    main()
