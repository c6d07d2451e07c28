"""Launches our own grouped products, which have the gather and the activation fused in."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_backends.activations import formula_of
from moe_backends.quantized import FORMATS, Quantized, levels_on
from moe_backends.records import FP8
from moe_backends.triton import kernels, packing
from moe_backends.triton.activations import Unit
from moe_backends.triton.architecture import Architecture, KernelTiles, Tiles
from moe_backends.triton.launch import blocks, contiguous, launch


class Rows(NamedTuple):
    """Sorted rows: those of `values`, or with an index, those of `values[token_of_row]`."""

    values: Tensor
    token_of_row: Tensor | None = None

    @property
    def length(self) -> int:
        return (self.values if self.token_of_row is None else self.token_of_row).shape[0]


class Products:
    """The products over one set of groups. Weights are `dense`, and all else is contiguous."""

    def __init__(self, arch: Architecture, offsets: Tensor) -> None:
        self.arch, self.offsets, self.groups = arch, offsets.contiguous(), offsets.shape[0] - 1

    def gathered(self, x: Tensor, token_of_row: Tensor) -> Rows:
        return Rows(x.contiguous(), token_of_row)

    def product(self, a: Rows, w: Tensor, bias: Tensor | None = None) -> Tensor:
        """a [N, in], w [G, out, in] -> [N, out]. The spare rows are unspecified."""
        out = a.values.new_empty(a.length, w.shape[1])
        return self._product(a, w, bias, (None, None), out)

    def with_zero_spare_rows(self, product: Tensor) -> Tensor:
        return product

    def fp8_product(self, a: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        a_codes, a_scales = self._in_fp8(a)
        w_codes, w_scales = self._in_fp8(w.flatten(0, 1))
        out = a.new_empty(a.shape[0], w.shape[1])
        return self._product(Rows(a_codes), w_codes.view(w.shape), bias, (a_scales, w_scales), out)

    def quantized_product(
        self, a: Rows, w: Quantized, bias: Tensor | None, transposed: bool = False
    ) -> Tensor:
        """a [N, in], w [G, out, in] -> [N, out]; or, if `transposed`, a [N, out] -> [N, in]."""
        kind, (codes, scales, *_) = FORMATS[w.format], w.contiguous()
        out = a.values.new_empty(a.length, w.shape[2 if transposed else 1])
        tiles = self._tiles(a, self.arch.tiles(out.dtype))
        tiles = tiles._replace(columns=min(tiles.columns, 64))  # Decoding them takes registers.
        levels = levels_on(w.format, out.device) if kind.levels else None
        launch(
            self.arch, kernels.quantized.quantized_product, self._programs(a, out.shape[1], tiles),
            *a, codes, scales, levels, *contiguous(bias), out,
            self.offsets, self.groups, *out.shape, a.values.shape[1],
            codes.shape[2], scales.shape[2],
            PER_WORD=32 // kind.bits, BLOCK=w.block, FP8=kind.byte == FP8, TRANSPOSED=transposed,
            **self._constants(tiles, out.dtype),
        )  # fmt: skip
        return out

    def weight_gradient(self, dy: Rows, a: Rows) -> Tensor:
        """dy [N, out], a [N, in] -> [G, out, in]"""
        height, width = dy.values.shape[1], a.values.shape[1]
        out = a.values.new_empty(self.groups, height, width)
        own = self._kernel_tiles(out)
        gathers = dy.token_of_row is not None or a.token_of_row is not None
        tiles = own.gathered_weight_gradient if gathers else own.weight_gradient
        programs = self.groups * blocks(height, tiles.rows) * blocks(width, tiles.columns)
        launch(
            self.arch, kernels.products.weight_gradient, programs,
            *dy, *a, out, self.offsets, height, width, **self._constants(tiles, out.dtype),
        )  # fmt: skip
        return out

    def hidden_layer(
        self, x: Rows, w: Tensor, bias: Tensor | None, unit: Unit, save: bool
    ) -> tuple[Tensor, Tensor]:
        """The activation [N, H], and the product before it, with no rows unless `save`."""
        hidden = x.values.new_empty(x.length, unit.width)
        saved = hidden.new_empty(x.length if save else 0, w.shape[1])
        swiglu, own = unit.formula == formula_of("swiglu"), self._kernel_tiles(w)
        tiles = self._tiles(x, own.hidden_layer if swiglu else self.arch.tiles(w.dtype))
        if unit.gap is not None and not self._decoding(x):
            tiles = tiles._replace(columns=tiles.columns // 2)
        interleaved = unit.formula.interleaved
        columns = 2 * tiles.columns if interleaved else tiles.columns
        descriptor = self._descriptor(x, w, columns, tiles.depth, unit.width)
        launch(
            self.arch, kernels.products.hidden_layer, self._programs(x, unit.width, tiles),
            *x, w, descriptor, *contiguous(bias), hidden, saved if save else None,
            self.offsets, self.groups, *hidden.shape, unit.gap, w.shape[2], *w.stride()[1:],
            INTERLEAVED=interleaved, TRANSPOSED=not w.is_contiguous(),
            **unit.constants(), **self._constants(tiles, w.dtype),
        )  # fmt: skip
        return hidden, saved

    def hidden_layer_backward(
        self, dy: Rows, w: Tensor, saved: Tensor, weight_of_row: Tensor, unit: Unit
    ) -> tuple[Tensor, Tensor, Tensor]:
        """w [G, H, D_out] -> the gradient of `saved`, that of the weights in parts [P, N] to add
        up, and weight · activation.
        """
        dsaved, weighted = torch.empty_like(saved), saved.new_empty(dy.length, unit.width)
        tiles = self._tiles(dy, self._kernel_tiles(w).hidden_layer_backward)
        parts = weight_of_row.new_empty(blocks(unit.width, tiles.columns), dy.length)
        descriptor = self._descriptor(dy, w, tiles.columns, tiles.depth)
        programs = self._programs(dy, unit.width, tiles)
        launch(
            self.arch, kernels.products.hidden_layer_backward, programs,
            *dy, w, descriptor, saved, weight_of_row, dsaved, parts, weighted,
            self.offsets, self.groups, *weighted.shape, unit.gap, w.shape[2], *w.stride()[1:],
            INTERLEAVED=unit.formula.interleaved, TRANSPOSED=not w.is_contiguous(),
            **unit.constants(), **self._constants(tiles, w.dtype),
        )  # fmt: skip
        return dsaved, parts, weighted

    def _product(
        self,
        a: Rows,
        w: Tensor,
        bias: Tensor | None,
        scales: tuple[Tensor | None, Tensor | None],
        out: Tensor,
    ) -> Tensor:
        tiles = self._tiles(a, self._kernel_tiles(w).product)
        descriptor = self._descriptor(a, w, tiles.columns, tiles.depth)
        launch(
            self.arch, kernels.products.product, self._programs(a, w.shape[1], tiles),
            *a, w, descriptor, *contiguous(bias), *scales, out,
            self.offsets, self.groups, *out.shape, w.shape[2], *w.stride()[1:],
            TRANSPOSED=not w.is_contiguous(), **self._constants(tiles, w.dtype),
        )  # fmt: skip
        return out

    def _decoding(self, a: Rows) -> bool:
        return a.length <= self.groups * self.arch.decode.rows

    def _kernel_tiles(self, matrices: Tensor) -> KernelTiles:
        """Odd sizes take a mask for each element, which leaves no registers for wide tiles."""
        if any(size % 16 for size in matrices.shape[1:]):
            return KernelTiles.like(self.arch.tiles(matrices.dtype))
        return self.arch.kernel_tiles(matrices.dtype)

    def _tiles(self, a: Rows, usual: Tiles) -> Tiles:
        return self.arch.tiles(a.values.dtype, decoding=True) if self._decoding(a) else usual

    def _programs(self, a: Rows, width: int, tiles: Tiles) -> int:
        """Enough for any offsets."""
        row_blocks = a.length // tiles.rows + self.groups + 1 if a.length else 0
        return row_blocks * blocks(width, tiles.columns)

    def _constants(self, tiles: Tiles, dtype: torch.dtype) -> dict[str, Any]:
        return tiles.constants() | {"PRECISION": "tf32" if self.arch.rounds(dtype) else "ieee"}

    def _descriptor(self, a: Rows, w: Tensor, columns: int, depth: int, gap: int = 0) -> Any:
        """For loads of `columns` × `depth` of w, some `gap` columns on. None if it is no gain."""
        # The host builds it anew for each launch, and in decoding the host's time is what counts.
        if not self.arch.descriptors or w.itemsize != 2 or self._decoding(a) or not w.numel():
            return None
        stored, block, start = w, [1, columns, depth], 0
        if not w.is_contiguous():
            stored, block, start = w.mT, [1, depth, columns], gap
        _, height, width = stored.shape
        # The copy engine starts every line on a multiple of 16 bytes.
        if any(n * w.itemsize % 16 for n in (w.storage_offset(), width, start)):
            return None
        from triton.tools.tensor_descriptor import TensorDescriptor  # Triton is optional.

        return TensorDescriptor(stored, list(stored.shape), [height * width, width, 1], block)

    def _in_fp8(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        assert self.arch.fp8 is not None
        codes, scales = packing.quantize_rows(self.arch, rows)
        # The same bits are worth half as much in the fnuz type, so every GPU gets the same values.
        fnuz = self.arch.fp8 == torch.float8_e4m3fnuz
        return codes.view(self.arch.fp8), 2 * scales if fnuz else scales
