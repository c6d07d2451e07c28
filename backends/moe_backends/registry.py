"""Which backend runs on a device."""

import functools
import warnings
from importlib import metadata

import torch

from moe_backends.cpu import CpuBackend
from moe_backends.cpu.library import VARIANTS
from moe_backends.cuda import CudaBackend
from moe_backends.interface import Backend
from moe_backends.rocm import RocmBackend
from moe_backends.self_check import SelfChecked
from moe_backends.xpu import XpuBackend

ENTRY_POINTS = "moe_integrations.backends"

_backends: dict[str, Backend] = {
    backend.name: backend
    for backend in (
        Backend(),
        *(XpuBackend(own_products=True), XpuBackend()),
        RocmBackend(),
        *(CudaBackend(own_products=True), CudaBackend()),
        *(*(CpuBackend(variant) for variant in VARIANTS), CpuBackend()),
    )
}
_warned_of_fusing: set[tuple[str, str]] = set()


class _Unloadable(Backend):
    """Stands for another package's backend that raised, so that asking for it gives the reason."""

    def __init__(self, name: str, reason: str) -> None:
        self.name, self._reason = name, reason

    def is_meant_for(self, device: torch.device) -> bool:
        return False

    def unavailable_reason(self, device: torch.device) -> str:
        return self._reason


def register(backend: Backend) -> None:
    """Adds a backend. On its device type, `"auto"` prefers the one that was added last."""
    _load_entry_points()
    _add(backend)


def _add(backend: Backend) -> None:
    if not isinstance(backend, Backend):
        raise TypeError(f"backend is {backend!r}; it must be an instance of a Backend subclass")
    if backend.name in ("auto", *_backends):
        raise ValueError(f"backend.name is {backend.name!r}, which is taken; give it another")
    _backends[backend.name] = backend
    cached_select.cache_clear()


@functools.cache
def _load_entry_points() -> None:
    """Each names a function or class that gives a `Backend` when it is called."""
    for entry in sorted(metadata.entry_points(group=ENTRY_POINTS), key=lambda entry: entry.name):
        try:
            _add(entry.load()())
        except Exception as error:  # Another package's fault must not stop programs that ignore it.
            reason = f"{entry.value} did not load ({type(error).__name__}: {error})"
            warnings.warn(f"Leaving out the backend {entry.name!r}: {reason}", stacklevel=2)
            _backends.setdefault(entry.name, _Unloadable(entry.name, reason))


def registered() -> dict[str, Backend]:
    """Every backend by name, usable here or not, the most preferred first. None is self-checked."""
    _load_entry_points()
    return dict(reversed(_backends.items()))


def select(device: torch.device | str, name: str = "auto") -> Backend:
    """The backend called `name`, or the best one for `device`.

    A named backend that cannot run raises. `"auto"` warns once when it has to pass one over.
    """
    return cached_select(torch.device(device), name)


@functools.cache
def cached_select(device: torch.device, name: str) -> Backend:
    if name == "auto":
        return cached_select(device, _best(device).name)
    if (backend := registered().get(name)) is None:
        raise ValueError(f"backend is {name!r}; it must be one of {['auto', *_backends]}")
    if reason := backend.unavailable_reason(device):
        raise ValueError(f"backend {name!r} cannot run: {reason}. 'auto' picks one that can")
    return SelfChecked(backend, device) if backend.checks_itself else backend


def _best(device: torch.device) -> Backend:
    candidates = [b for b in registered().values() if b.is_meant_for(device)]
    best = next(b for b in candidates if b.unavailable_reason(device) is None)
    if best is not candidates[0]:
        warnings.warn(
            f"Using the slower {best.name!r} backend on {device.type}, because "
            f"{candidates[0].name!r} cannot run: {candidates[0].unavailable_reason(device)}",
            stacklevel=4,
        )
    return best


def fusing(backend: Backend, activation: str) -> Backend:
    """`backend`, or with one warning the next best whose expert MLP takes `activation`."""
    chosen = backend
    while not chosen.fuses(activation):
        chosen = chosen.next_best()
    if chosen is not backend and (backend.name, activation) not in _warned_of_fusing:
        _warned_of_fusing.add((backend.name, activation))
        warnings.warn(
            f"Using the experts of the backend {chosen.name!r}, because {backend.name!r} does not "
            f"fuse {activation!r}. If it can, override its `fuses`.",
            stacklevel=2,
        )
    return chosen
