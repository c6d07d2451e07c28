"""C++ kernels for the CPU, behind a C ABI."""

from moe_backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
