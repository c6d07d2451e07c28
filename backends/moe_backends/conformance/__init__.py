"""The suite that every backend is held to. It needs no test framework.

    python -m moe_backends.conformance NAME --device cuda

Its answers come from slow fp64 loops, and share no code with `reference`.
"""

from moe_backends.conformance.suite import Check, checks, run

__all__ = ["Check", "checks", "run"]
