"""Which backend runs on a device."""

import functools
import warnings

import torch

from moe_backends.cpu import CpuBackend
from moe_backends.cpu.library import VARIANTS
from moe_backends.interface import Backend

_backends: dict[str, Backend] = {
    backend.name: backend
    for backend in (Backend(), *(CpuBackend(variant) for variant in VARIANTS), CpuBackend())
}


def register(backend: Backend) -> None:
    """Adds a backend. On its device type, `"auto"` prefers the one that was added last."""
    if not isinstance(backend, Backend):
        raise TypeError(f"backend is {backend!r}; it must be an instance of a Backend subclass")
    if backend.name in ("auto", *_backends):
        raise ValueError(f"backend.name is {backend.name!r}, which is taken; give it another")
    _backends[backend.name] = backend
    _select.cache_clear()


def registered() -> dict[str, Backend]:
    """Every backend by name, usable here or not, the most preferred first."""
    return dict(reversed(_backends.items()))


def select(device: torch.device | str, name: str = "auto") -> Backend:
    """The backend called `name`, or the best one for `device`.

    A named backend that cannot run raises. `"auto"` warns once when it has to pass one over.
    """
    return _select(torch.device(device), name)


@functools.cache
def _select(device: torch.device, name: str) -> Backend:
    if name == "auto":
        return _best(device)
    if name not in _backends:
        raise ValueError(f"backend is {name!r}; it must be one of {['auto', *_backends]}")
    if reason := _backends[name].unavailable_reason(device):
        raise ValueError(f"backend {name!r} cannot run: {reason}. 'auto' picks one that can")
    return _backends[name]


def _best(device: torch.device) -> Backend:
    candidates = [b for b in registered().values() if b.device_type in (None, device.type)]
    best = next(b for b in candidates if b.unavailable_reason(device) is None)
    if best is not candidates[0]:
        warnings.warn(
            f"Using the slower {best.name!r} backend on {device.type}, because "
            f"{candidates[0].name!r} cannot run: {candidates[0].unavailable_reason(device)}",
            stacklevel=4,
        )
    return best
