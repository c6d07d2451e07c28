"""Intel's GPUs, through torch.xpu. Nothing here needs IPEX."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from moe_backends.triton import Architecture, Tiles, TritonBackend
from moe_backends.triton.backend import DTYPES
from moe_backends.triton.torch_products import OnePerGroup
from moe_backends.xpu import sycl

# Our products' masked loads are reported to miss Intel's fast path, so oneDNN's are the default.
_XE = Architecture(
    "xe",
    warp_size=16,
    half=Tiles(128, 128, 32, warps=32, stages=2),
    single=Tiles(64, 64, 16, warps=16, stages=2),
    decode=Tiles(16, 64, 64, warps=8, stages=2),
    torch_dtypes=DTYPES,
)


class XpuBackend(TritonBackend):
    name, device_type, collectives, interpreted = "xpu", "xpu", "xccl", "xe"
    architectures: ClassVar = {_XE.name: _XE}
    torch_products = OnePerGroup

    def why_no_device(self, device: torch.device) -> str | None:
        if torch.version.xpu is None:
            return "this torch is not built for XPU; install an XPU build from pytorch.org"
        if not torch.xpu.is_available():
            return "torch sees no Intel GPU; check the driver and ZE_AFFINITY_MASK"
        return None

    def detect(self, device: torch.device) -> Architecture:
        return _XE

    def pack_signs(self, x: Tensor) -> Tensor:
        return self._packer(x).pack_signs(x)

    def unpack_signs(self, bits: Tensor, n: int) -> Tensor:
        return self._packer(bits).unpack_signs(bits, n)

    def compress_signs(self, x: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
        return self._packer(x).compress_signs(x, error)

    def feed_back(self, x: Tensor, error: Tensor, scale: Tensor) -> None:
        self._packer(x).feed_back(x, error, scale)

    def expand_signs(self, bits: Tensor, scales: Tensor, out: Tensor) -> None:
        self._packer(out).expand_signs(bits, scales, out)

    def _packer(self, tensor: Tensor) -> Any:
        """The SYCL kernels if they build, and otherwise, or as `xpu-triton`, the Triton ones."""
        native = tensor.device.type == self.device_type and not self._own_products
        return (sycl.packer(tensor.device) if native else None) or super()
