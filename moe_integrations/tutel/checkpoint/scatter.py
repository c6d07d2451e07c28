"""`python -m moe_integrations.tutel.checkpoint.scatter`: one file -> per-rank files."""

import argparse
from collections.abc import Sequence

from moe_integrations.tutel.checkpoint import files


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Cuts a gathered Tutel file into per-rank files.")
    parser.add_argument("--input", required=True)
    parser.add_argument("--output_size", required=True, type=int, help="the number of ranks")
    parser.add_argument("--outputs", required=True, help="a path with {rank} and perhaps {size}")
    parser.add_argument("--namespace", default="", help="where the state dict lies, as in a/b")
    given = parser.parse_args(arguments)
    try:
        contents, whole = files.read(given.input, given.namespace)
        files.write_ranks(given.outputs, given.output_size, contents, whole)
    except (ValueError, OSError) as error:
        parser.exit(1, f"scatter: {error}\n")


if __name__ == "__main__":
    main()
