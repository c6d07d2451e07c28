"""Counts what a rank hands to its process groups, from C++ as well as from Python."""

import contextlib
import math
from types import SimpleNamespace
from unittest import mock

import torch

from moe_integrations.collectives.shared_memory import links_of

_ITEM_BYTES = {"double": 8, "long int": 8, "float": 4, "int": 4, "unsigned char": 1}
_ITEM_BYTES |= {"c10::Half": 2, "c10::BFloat16": 2}


def through_gloo():
    """Inside, on all ranks, no message goes through shared memory."""
    return mock.patch.dict(links_of, clear=True)


@contextlib.contextmanager
def traffic():
    """After the block, the result has the `calls` that sent tensors, their `names` and `bytes`."""
    count = SimpleNamespace()
    with through_gloo(), torch.autograd.profiler.profile(record_shapes=True) as profile:
        yield count
    events = [e for e in profile.kineto_results.events() if e.name().startswith("gloo:")]
    sent = [event for event in events if event.name() != "gloo:recv"]
    count.calls, count.names = len(sent), [event.name() for event in sent]
    count.bytes = sum(
        math.prod(shape) * _ITEM_BYTES[dtype]
        for event in sent
        for shape, dtype in zip(event.shapes(), event.dtypes(), strict=True)
    )
