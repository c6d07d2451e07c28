"""Sign packing in SYCL: builds packbits.cpp on first use, and runs it on torch's XPU queue.

It ships as source because the SYCL runtime's ABI changes with torch's release.
"""

import ctypes
import functools
import hashlib
import math
import os
import re
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

import torch
from torch import Tensor

from moe_backends.interface import Backend

_SOURCE = Path(__file__).with_name("packbits.cpp")
_FLAGS = ("-fsycl", "-fno-sycl-id-queries-fit-in-int", "-fp-model=precise", "-O2", "-fPIC")


class SyclPacker(Backend):
    """The sign operators, for tensors on an XPU or, through Intel's OpenCL device, on the CPU."""

    name = "sycl"

    def __init__(self, library: ctypes.CDLL, device_type: str) -> None:
        self._library, self.device_type = library, device_type
        self._cpu_queue = ctypes.c_void_p()
        if device_type == "cpu":
            self._call("moe_new_cpu_queue", ctypes.byref(self._cpu_queue))

    def describe(self) -> str:
        return "sign packing in SYCL"

    def pack_signs(self, x: Tensor) -> Tensor:
        if not self._is_here(x) or x.dtype != torch.float32:
            return super().pack_signs(x)
        bits = x.new_empty((x.numel() + 7) // 8, dtype=torch.uint8)
        self._launch("moe_pack_signs", x.contiguous(), x.numel(), bits)
        return bits

    def unpack_signs(self, bits: Tensor, n: int) -> Tensor:
        if not self._is_here(bits):
            return super().unpack_signs(bits, n)
        signs = bits.new_empty(n, dtype=torch.float32)
        self.expand_signs(bits[None, None], signs.new_ones(1, 1), signs)
        return signs

    def compress_signs(self, x: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
        if not self._is_here(x):
            return super().compress_signs(x, error)
        squares = x.new_empty((len(x) + 7) // 8)
        bits = torch.empty_like(squares, dtype=torch.uint8)
        self._launch("moe_compress_signs", x.contiguous(), error, len(x), bits, squares)
        return bits, (squares.sum() / max(len(x), 1)).sqrt()

    def feed_back(self, x: Tensor, error: Tensor, scale: Tensor) -> None:
        if not self._is_here(x):
            return super().feed_back(x, error, scale)
        return self._launch("moe_feed_back", x.contiguous(), error, len(x), scale)

    def expand_signs(self, bits: Tensor, scales: Tensor, out: Tensor) -> None:
        if not self._is_here(out):
            return super().expand_signs(bits, scales, out)
        bits, scales = bits.contiguous(), scales.contiguous()
        return self._launch("moe_expand_signs", bits, scales, *bits.shape, len(out), out)

    def _is_here(self, tensor: Tensor) -> bool:
        return tensor.device.type == self.device_type

    def _launch(self, kernel: str, first: Tensor, *others: Tensor | int) -> None:
        arguments = [
            ctypes.c_void_p(a.data_ptr()) if isinstance(a, Tensor) else ctypes.c_int64(a)
            for a in (first, *others)
        ]
        if self.device_type == "xpu":  # torch reuses memory in this queue's order, so do not wait.
            stream = torch.xpu.current_stream(first.device)
            self._call(kernel, ctypes.c_void_p(stream.sycl_queue), *arguments)
        else:
            self._call(kernel, self._cpu_queue, *arguments)
            self._call("moe_wait", self._cpu_queue)

    def _call(self, name: str, *arguments: object) -> None:
        function = getattr(self._library, name)
        function.restype = ctypes.c_char_p
        if message := function(*arguments):
            raise RuntimeError(f"{name} failed: {message.decode()}")


@functools.cache
def packer(device: torch.device) -> SyclPacker | None:
    """The kernels, checked on `device`. If they cannot run it warns once, and returns None."""
    try:
        kernels = SyclPacker(ctypes.CDLL(str(_built())), device.type)
        _check_against_reference(kernels, device)
    except (OSError, RuntimeError) as error:
        message = f"Packing signs without the SYCL kernels on {device}, because {error}"
        warnings.warn(message, stacklevel=2)
        return None
    return kernels


def _built() -> Path:
    """The library for this source, compiler and torch, from the cache if it is there."""
    if (compiler := shutil.which("icpx")) is None:
        raise OSError("icpx is not on PATH (install Intel's oneAPI DPC++ compiler)")
    version = _run(compiler, "--version")
    year = re.search(r"\b(20\d\d)\.\d", version)
    if torch.version.xpu and year and year[1] != (wanted := torch.version.xpu[:4]):
        raise OSError(f"icpx is of oneAPI {year[1]}, and this torch needs that of {wanted}")

    key = repr((_SOURCE.read_bytes(), _FLAGS, version, torch.__version__, torch.version.xpu))
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "moe-integrations")
    library = folder / f"packbits-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # Ranks may build at once.
            _run(compiler, *_FLAGS, "-shared", str(_SOURCE), "-o", f"{scratch}/built.so")
            os.replace(f"{scratch}/built.so", library)
    return library


def _run(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise OSError(f"icpx failed: {done.stderr.strip()[-1000:]}")
    return done.stdout


def _check_against_reference(kernels: Backend, device: torch.device) -> None:
    def results(backend: Backend, device: torch.device) -> list[Tensor]:
        special = [0.0, -0.0, math.nan, math.inf, -math.inf, -1e-45, 1e-45, -1.0, 1.0]
        x = (torch.arange(1003, device=device) * 37 % 101 - 50).float()
        error, out = x.flip(0) / 4, torch.empty_like(x[:499])
        bits, scale = backend.compress_signs(x, error)
        backend.feed_back(x, error, scale.round())
        backend.expand_signs(bits.view(2, 3, 21), x[:6].view(2, 3), out)
        return [backend.pack_signs(x.new_tensor(special)), bits, scale, error, out]

    pairs = zip(results(kernels, device), results(Backend(), torch.device("cpu")), strict=True)
    if not all(torch.allclose(ours.cpu().float(), right.float()) for ours, right in pairs):
        raise RuntimeError("their results differ from those of the reference backend")
