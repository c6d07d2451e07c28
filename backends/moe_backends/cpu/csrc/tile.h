// The innermost loop: a tile of a product, summed in registers.
#pragma once

#include "pack.h"

namespace moe {

using Tile = float[kTileRows][kPanelColumns];

// tile = (resume ? tile : 0) + left · panel, for the first Height rows and Width vectors.
template <class T, int Height, int Width>
void multiply_fixed_tile(const float* const* left, const float* panel, Index words, bool resume,
                         Tile& tile) {
  Vec sums[Height][Width];
#pragma GCC unroll 8
  for (int row = 0; row < Height; ++row)
#pragma GCC unroll 4
    for (int v = 0; v < Width; ++v) sums[row][v] = resume ? load(tile[row] + v * kLanes) : Vec{};

#pragma GCC unroll 2
  for (Index word = 0; word < words; ++word) {
    Vec right[Width];
#pragma GCC unroll 4
    for (int v = 0; v < Width; ++v) right[v] = load(panel + word * kPanelColumns + v * kLanes);
#pragma GCC unroll 8
    for (int row = 0; row < Height; ++row) {
      float value;  // A pair of bf16 values is aligned to two bytes only.
      std::memcpy(&value, reinterpret_cast<const char*>(left[row]) + 4 * word, sizeof value);
#pragma GCC unroll 4
      for (int v = 0; v < Width; ++v)
        sums[row][v] = multiply_add<T>(sums[row][v], splat(value), right[v]);
    }
  }

#pragma GCC unroll 8
  for (int row = 0; row < Height; ++row)
#pragma GCC unroll 4
    for (int v = 0; v < Width; ++v) store(tile[row] + v * kLanes, sums[row][v]);
}

// The smallest instance that covers `rows` by `columns`.
template <class T, int Height = kTileRows, int Width = kTileVectors>
MOE_INLINE auto tile_kernel(Index rows, Index columns) -> decltype(&multiply_fixed_tile<T, 1, 1>) {
  if constexpr (Height > 1)
    if (rows < Height) return tile_kernel<T, Height - 1, Width>(rows, columns);
  if constexpr (Width > 1)
    if (columns <= (Width - 1) * kLanes) return tile_kernel<T, Height, Width - 1>(Height, columns);
  return &multiply_fixed_tile<T, Height, Width>;
}

}  // namespace moe
