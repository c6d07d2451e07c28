"""Intel's GPUs: the Triton kernels, and sign packing in SYCL."""

from moe_backends.xpu.backend import XpuBackend

__all__ = ["XpuBackend"]
