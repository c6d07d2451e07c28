"""`python -m moe_integrations.tutel.checkpoint.gather`: per-rank files -> one file."""

import argparse
from collections.abc import Sequence

from moe_integrations.tutel.checkpoint import files


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Joins Tutel's per-rank files into one.")
    parser.add_argument("--inputs", required=True, help="a path with {rank} and perhaps {size}")
    parser.add_argument("--input_size", required=True, type=int, help="the number of ranks")
    parser.add_argument("--output", required=True)
    parser.add_argument("--namespace", default="", help="where the state dict lies, as in a/b")
    parser.add_argument("--default_num_global_experts", type=int, default=0)
    given = parser.parse_args(arguments)
    try:
        experts = given.default_num_global_experts
        contents, _ = files.read_ranks(given.inputs, given.input_size, given.namespace, experts)
        files.write(given.output, contents)
    except (ValueError, OSError) as error:
        parser.exit(1, f"gather: {error}\n")


if __name__ == "__main__":
    main()
