// A product with a few rows, as in decoding. Memory sets its pace, so nothing is packed: each line
// of the weights is read once, in order, into dot products.
#pragma once

#include "tile.h"

namespace moe {

constexpr int kStreamLines = 4, kStreamRows = kTileVectors == 4 ? 3 : 2;
constexpr Index kStreamAheadBytes = 16 * 1024;

// sums[row][line] = left[row] · right[line]. It also fetches what lies `ahead` of the right lines.
template <class T, int Height>
MOE_INLINE void dot_lines(Rows<const T> left, const T* const* right, Index depth, Index ahead,
                          float (*sums)[kPanelColumns], Index column) {
  using Reader = WordReader<T, false>;
  const T* starts[Height];
  for (int row = 0; row < Height; ++row) starts[row] = left[row];
  Vec dots[Height][kStreamLines] = {};
  const auto add = [&](Index k, Index count) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int line = 0; line < kStreamLines; ++line) {
      prefetch_far(right[line] + k + ahead);
      const Vec words = Reader::read(right + line, k, 1, count);
#pragma GCC unroll 4
      for (int row = 0; row < Height; ++row)
        dots[row][line] =
            multiply_add<T>(dots[row][line], Reader::read(starts + row, k, 1, count), words);
    }
  };
  Index k = 0;
  for (; k + Reader::kSquareColumns <= depth; k += Reader::kSquareColumns)
    add(k, Reader::kSquareColumns);
  if (k < depth) add(k, depth - k);
#pragma GCC unroll 4
  for (int row = 0; row < Height; ++row)
#pragma GCC unroll 4
    for (int line = 0; line < kStreamLines; ++line)
      sums[row][column + line] = sum_lanes(dots[row][line]);
}

// tile = left · the first `width` lines of right, for `height` rows.
template <class T>
void stream_tile(Rows<const T> left, Rows<const T> right, Index height, Index width, Index depth,
                 Tile& tile) {
  const Index step = kStreamLines * right.stride;
  const Index ahead = round_up(kStreamAheadBytes / sizeof(T), std::max<Index>(step, 1));
  for (Index column = 0; column < width; column += kStreamLines) {
    const T* lines[kStreamLines];
    for (int line = 0; line < kStreamLines; ++line)
      lines[line] = right[std::min(column + line, width - 1)];
    Index row = 0;
    for (; row + kStreamRows <= height; row += kStreamRows)
      dot_lines<T, kStreamRows>(left.from(row), lines, depth, ahead, tile + row, column);
    for (; row < height; ++row)
      dot_lines<T, 1>(left.from(row), lines, depth, ahead, tile + row, column);
  }
}

// As `multiply`, for at most kTileRows rows.
template <class T, class Sink>
void stream(Rows<const T> left, Rows<const T> right, Shape shape, Sink sink) {
  Tile tile{};
  for (Index column = 0; column < shape.columns; column += kPanelColumns) {
    const Index width = std::min(kPanelColumns, shape.columns - column);
    stream_tile(left, right.from(column), shape.rows, width, shape.depth, tile);
    sink.from(0, column).write(tile, shape.rows, width);
  }
}

}  // namespace moe
