// The innermost loop: a tile of a product, summed in registers.
#pragma once

#include "pack.h"
#include "prefetch.h"

namespace moe {

using Tile = float[kTileRows][kPanelColumns];

// tile = (resume ? tile : 0) + left · panel, for the first Height rows and Width vectors.
template <class T, int Height, int Width>
MOE_INLINE void multiply_fixed_tile(const float* const* left, const float* panel, Index words,
                                    bool resume, Lookahead& lookahead, Tile& tile) {
  Lookahead ahead = lookahead;
  Vec sums[Height][Width];
#pragma GCC unroll 8
  for (int row = 0; row < Height; ++row)
#pragma GCC unroll 4
    for (int v = 0; v < Width; ++v) sums[row][v] = resume ? load(tile[row] + v * kLanes) : Vec{};

#pragma GCC unroll 2
  for (Index word = 0; word < words; ++word) {
    ahead.step();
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
  lookahead = ahead;

#pragma GCC unroll 8
  for (int row = 0; row < Height; ++row)
#pragma GCC unroll 4
    for (int v = 0; v < Width; ++v) store(tile[row] + v * kLanes, sums[row][v]);
}

// The usual case, in which the sums go from the registers straight to a sink.
template <class T, class Sink>
__attribute__((noinline)) void multiply_whole_tile(const float* const* left, const float* panel,
                                                   Index words, Lookahead& lookahead,
                                                   const Sink& target) {
  Tile tile;
  multiply_fixed_tile<T, kTileRows, kTileVectors>(left, panel, words, false, lookahead, tile);
  const Sink sink = target;
  sink.write(tile, kTileRows, kPanelColumns);
}

// A tile's arithmetic with no memory behind it, which is the processor's peak. Returns the count of
// multiplications and additions.
template <class T>
Index multiply_in_registers(Index words) {
  constexpr int kSums = kTileRows * kTileVectors;
  volatile float unknown = 0;  // To the compiler, which would otherwise leave the work out.
  Vec sums[kSums];
  const Vec factor = splat(unknown);
  for (Vec& sum : sums) sum = splat(unknown);
  for (Index word = 0; word < words; ++word)
#pragma GCC unroll 32
    for (int i = 0; i < kSums; ++i) sums[i] = multiply_add<T>(sums[i], factor, sums[i]);
  for (const Vec& sum : sums) unknown = sum_lanes(sum);
  return 2 * words * kSums * kLanes * kPerWord<T>;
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
