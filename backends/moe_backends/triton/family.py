"""What a family of GPUs supplies: its architectures, and how to tell which one a device has."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from moe_backends.interface import Backend
from moe_backends.records import FP8
from moe_backends.triton.architecture import Architecture
from moe_backends.triton.launch import interpreting, why_no_triton
from moe_backends.triton.products import Products
from moe_backends.triton.torch_products import GroupedMM, OnePerGroup


class Family(Backend):
    """
    Args:
        own_products: use our products also where torch's are the safer default.
        architecture: the tiles and defaults of this one, whatever the device is.
    """

    checks_itself = True
    architectures: ClassVar[Mapping[str, Architecture]]
    interpreted: ClassVar[str]  # The architecture that the interpreter plays.
    collectives: ClassVar[str]  # The library behind torch.distributed.
    torch_products: ClassVar[type[OnePerGroup]] = GroupedMM

    def __init__(self, *, own_products: bool = False, architecture: str | None = None) -> None:
        if architecture not in (None, *self.architectures):
            known = list(self.architectures)
            raise ValueError(f"architecture is {architecture!r}; it must be one of {known}")
        self.name = f"{self.name}-triton" if own_products else self.name
        self._own_products, self._given = own_products, architecture
        self._detected: dict[torch.device, Architecture] = {}

    def detect(self, device: torch.device) -> Architecture:
        raise NotImplementedError

    def why_no_device(self, device: torch.device) -> str | None:
        """Why torch cannot use `device` as one of this family, with what to install."""
        raise NotImplementedError

    def architecture(self, device: torch.device) -> Architecture:
        if self._given:
            return self.architectures[self._given]
        if device.type != self.device_type:
            return self.architectures[self.interpreted]._replace(torch_dtypes=())
        if device not in self._detected:
            self._detected[device] = self.detect(device)
        return self._detected[device]

    def unavailable_reason(self, device: torch.device) -> str | None:
        if device.type == "cpu" and not interpreting():
            return (
                f"it runs on {self.device_type} devices, and on the cpu only under Triton's "
                "interpreter (TRITON_INTERPRET=1)"
            )
        reason = None
        if device.type != "cpu":
            reason = super().unavailable_reason(device) or self.why_no_device(device)
        if reason is None and (missing := why_no_triton()):
            reason = f"{missing}; install the Triton that your build of torch requires"
        return reason

    def supports(self, device: torch.device, dtype: torch.dtype) -> bool:
        if dtype == FP8:
            return self.architecture(device).fp8 is not None
        return super().supports(device, dtype)

    def describe(self) -> str:
        kind = "interpreted Triton kernels" if interpreting() else "Triton kernels"
        return f"{kind}{' for every product' if self._own_products else ''}, {self.collectives}"

    def next_best(self) -> Backend:
        if self._own_products:
            return super().next_best()
        return type(self)(own_products=True, architecture=self._given)

    def _products(self, offsets: Tensor, matrices: list[Tensor], biased: bool) -> Products:
        """Chosen from the architecture, the dtype and the shapes, and never by timing."""
        arch = self.architecture(offsets.device)
        safer = not self._own_products and matrices[0].dtype in arch.torch_dtypes
        if safer and self.torch_products.takes(offsets.shape[0] - 1, matrices, biased):
            return self.torch_products(arch, offsets)
        return Products(arch, offsets)
