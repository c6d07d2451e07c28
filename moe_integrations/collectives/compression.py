"""The smaller forms that rows may take on their way through an all-to-all."""

from typing import NamedTuple

import torch
from torch import Tensor

import moe_backends

EXCHANGE_DTYPES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}
_SCALE_BYTES = 4


class Compression(NamedTuple):
    """Rows [N, D] travel as "bf16", or as "fp8" with a float32 scale for each."""

    dtype: str
    backend: str = "auto"

    def encode(self, rows: Tensor) -> Tensor:
        if self.dtype == "bf16":
            return rows.bfloat16() if rows.element_size() > 2 else rows
        codes, scales = moe_backends.select(rows.device, self.backend).quantize_rows(rows)
        return torch.cat([scales.view(torch.uint8).view(len(rows), _SCALE_BYTES), codes], dim=1)

    def decode(self, sent: Tensor, dtype: torch.dtype) -> Tensor:
        if self.dtype == "bf16":
            return sent.to(dtype)
        scales = sent[:, :_SCALE_BYTES].flatten().view(torch.float32)
        backend = moe_backends.select(sent.device, self.backend)
        return backend.dequantize_rows(sent[:, _SCALE_BYTES:], scales, dtype)
