"""The list of checks, and running them."""

import functools
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from moe_backends.conformance import dispatch, experts, gating, packing, products, quantized
from moe_backends.conformance.guards import Guarded
from moe_backends.interface import Backend
from moe_backends.records import FP8

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Check(NamedTuple):
    """`check(backend, device)` raises if the backend is wrong."""

    name: str
    function: Callable[[Backend], None]
    needs: tuple[torch.dtype, ...]

    def applies_to(self, backend: Backend, device: torch.device | str) -> bool:
        return all(backend.supports(torch.device(device), dtype) for dtype in self.needs)

    def __call__(self, backend: Backend, device: torch.device | str) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.function(Guarded(backend, torch.device(device)))


def checks(dtypes: Sequence[torch.dtype] = DTYPES) -> list[Check]:
    """Those in each dtype. The ones that have no dtype come with float32."""
    found = []
    for module in (gating, dispatch, products, experts, quantized, packing):
        prefix = module.__name__.rpartition(".")[2]
        for dtype in dtypes:
            for function in module.IN_EACH_DTYPE:
                name = f"{prefix}.{function.__name__}[{str(dtype).removeprefix('torch.')}]"
                needs = (dtype, FP8) if function is products.fp8_products else (dtype,)
                found.append(Check(name, functools.partial(function, dtype=dtype), needs))
        if torch.float32 in dtypes:
            found += [Check(f"{prefix}.{once.__name__}", once, ()) for once in module.ONCE]
    return found


def run(
    backend: Backend, device: torch.device | str, dtypes: Sequence[torch.dtype] = DTYPES
) -> Iterator[tuple[str, str | None]]:
    """Each check's name, and why it failed or None. It leaves out dtypes that the device lacks."""
    for check in checks(dtypes):
        if check.applies_to(backend, device):
            try:
                check(backend, device)
            except Exception as error:
                yield check.name, " ".join("".join(traceback.format_exception_only(error)).split())
            else:
                yield check.name, None
