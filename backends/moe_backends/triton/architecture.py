"""What the kernels need to know about a GPU."""

from typing import NamedTuple

import torch


class Tiles(NamedTuple):
    """One program's share of a product: its output, and how much of the depth a step takes."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def constants(self) -> dict[str, int]:
        sizes = {"ROWS": self.rows, "COLUMNS": self.columns, "DEPTH": self.depth}
        return sizes | {"num_warps": self.warps, "num_stages": self.stages}


class Architecture(NamedTuple):
    name: str
    warp_size: int
    half: Tiles  # For fp16 and bf16, and with twice the depth for fp8.
    single: Tiles  # For fp32.
    decode: Tiles  # For 16 bits, when groups have few rows and reading the weights is all the work.
    fp8: torch.dtype | None = None  # What its matrix instructions take.
    torch_dtypes: tuple[torch.dtype, ...] = ()  # For these, torch's products are the safer default.

    def tiles(self, dtype: torch.dtype, decoding: bool = False) -> Tiles:
        if dtype == torch.float32 and not decoding:
            return self.single
        tiles = self.decode if decoding else self.half
        return tiles._replace(depth=tiles.depth * 2 // dtype.itemsize)
