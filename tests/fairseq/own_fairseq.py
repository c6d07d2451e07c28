"""Stands for a user's own fairseq-train: it can be imported, and has nothing of ours."""

import dataclasses
import sys

stock = dataclasses.dataclass


def hashable(cls=None, **options):
    if cls is None:
        return lambda cls: hashable(cls, **options)
    return stock(cls, **options | ({"eq": False} if cls.__module__.startswith("fairseq") else {}))


if __name__ == "__main__":
    dataclasses.dataclass = hashable
    from fairseq_cli.train import cli_main

    dataclasses.dataclass = stock
    assert "moe_integrations" not in sys.modules
    cli_main()
