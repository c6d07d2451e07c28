"""NVIDIA's GPUs, from Ampere on."""

from typing import ClassVar

import torch
from torch import Tensor

from moe_backends.triton import Architecture, Tiles, TritonBackend

_AMPERE = Architecture(
    "sm_80",
    warp_size=32,
    half=Tiles(128, 128, 64, warps=8, stages=3),
    single=Tiles(64, 64, 16, warps=8, stages=3),
    decode=Tiles(16, 64, 128, warps=4, stages=3),
)
_ADA = _AMPERE._replace(fp8=torch.float8_e4m3fn)
# Here torch's grouped_mm is one kernel in bf16. Elsewhere it is a loop that waits for the device.
_HOPPER = _ADA._replace(torch_dtypes=(torch.bfloat16,))


class CudaBackend(TritonBackend):
    name, device_type, collectives, interpreted = "cuda", "cuda", "NCCL", "sm_90"
    architectures: ClassVar = {
        arch.name: arch
        for arch in (
            _AMPERE,
            _HOPPER._replace(name="sm_90"),
            _HOPPER._replace(name="sm_100"),
            _ADA._replace(name="sm_120"),
        )
    }

    def is_meant_for(self, device: torch.device) -> bool:
        return super().is_meant_for(device) and torch.version.hip is None

    def why_no_device(self, device: torch.device) -> str | None:
        if torch.version.cuda is None:
            return "this torch is not built for CUDA; install a CUDA build from pytorch.org"
        if not torch.cuda.is_available():
            return "torch sees no NVIDIA GPU; check the driver and CUDA_VISIBLE_DEVICES"
        if (capability := torch.cuda.get_device_capability(device)) < (8, 0):
            return "the GPU has compute capability {}.{}, and Triton needs 8.0".format(*capability)
        return None

    def detect(self, device: torch.device) -> Architecture:
        major, minor = torch.cuda.get_device_capability(device)
        name = f"sm_{major}{minor}"
        nearest = _AMPERE if (major, minor) < (8, 9) else _ADA
        return self.architectures.get(name, nearest._replace(name=name))

    def _wide_mm(self, a: Tensor, b: Tensor) -> Tensor:
        if a.is_cuda and a.itemsize == 2 and a.numel():  # cuBLAS can keep its fp32 sums.
            return torch.mm(a, b, out_dtype=torch.float32)
        return super()._wide_mm(a, b)
