// Products with at most kTileRows tokens, as in decoding. Memory sets their pace, so nothing is
// packed: the weights, or their gradient, are passed over once, in the order in which they lie.
#pragma once

#include "product.h"

namespace moe {

constexpr int kStreamLines = 4, kStreamRows = kTileVectors == 4 ? 3 : 2;
constexpr Index kStreamAheadBytes = 12 * 1024;

// sums[row][line] = left[row] · right[line]. Meanwhile it fetches the memory from `ahead` on, as
// one stream, which is up to a third faster than a stream for each line.
template <class T, int Height>
MOE_INLINE void dot_lines(Rows<const T> left, const T* const* right, Index depth, const T* ahead,
                          float (*sums)[kPanelColumns], Index column) {
  using Reader = WordReader<T, false>;
  const T* starts[Height];
  for (int row = 0; row < Height; ++row) starts[row] = left[row];
  Vec dots[Height][kStreamLines] = {};
  const auto add = [&](Index k, Index count) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int line = 0; line < kStreamLines; ++line) {
      __builtin_prefetch(ahead + kStreamLines * k + line * Reader::kSquareColumns);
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
  const Index lead = std::max<Index>(kStreamAheadBytes / sizeof(T), kStreamLines * right.stride);
  for (Index column = 0; column < width; column += kStreamLines) {
    const T* lines[kStreamLines];
    for (int line = 0; line < kStreamLines; ++line)
      lines[line] = right[std::min(column + line, width - 1)];
    const T* ahead = lines[0] + lead;
    Index row = 0;
    for (; row + kStreamRows <= height; row += kStreamRows)
      dot_lines<T, kStreamRows>(left.from(row), lines, depth, ahead, tile + row, column);
    for (; row < height; ++row)
      dot_lines<T, 1>(left.from(row), lines, depth, ahead, tile + row, column);
  }
}

// As `multiply`, with a right operand of [columns, depth].
template <class T, class Sink>
void stream(Rows<const T> left, Rows<const T> right, Shape shape, Sink sink) {
  Tile tile{};
  for (Index column = 0; column < shape.columns; column += kPanelColumns) {
    const Index width = std::min(kPanelColumns, shape.columns - column);
    stream_tile(left, right.from(column), shape.rows, width, shape.depth, tile);
    sink.from(0, column).write(tile, shape.rows, width);
  }
}

// tiles += left[:, k:] · right[k:, :], for the next kStreamLines words of the depth.
template <class T>
MOE_INLINE void add_words(Rows<const T> left, Rows<const T> right, Shape shape, Index k,
                          Lookahead& lookahead, Tile* tiles) {
  constexpr Index kDepth = kStreamLines * kPerWord<T>;
  const Index depth = std::min(kDepth, shape.depth - k);
  float factors[kTileRows][kLanes];
  for (Index row = 0; row < shape.rows; ++row) {
    const T* start = left[row];
    store(factors[row], WordReader<T, false>::read(&start, k, 1, depth));
  }
  const T* starts[kDepth];
  for (Index i = 0; i < kDepth; ++i) starts[i] = right[k + std::min(i, depth - 1)];

  for_each_vector(shape.columns, [&](Index column, Index count) __attribute__((always_inline)) {
    for (Index i = 0; i < kDepth * kLanes; i += kCacheLine / sizeof(T)) lookahead.step();
    Vec words[kStreamLines];
    for (Index word = 0, i = 0; word < kStreamLines; ++word, i += kPerWord<T>)
      words[word] = WordReader<T, true>::read(starts + i, column, depth - i, count);
    for (Index row = 0; row < shape.rows; ++row) {
      float* place = tiles[column / kPanelColumns][row] + column % kPanelColumns;
      Vec sums = load(place);
      for (Index word = 0; word < kStreamLines; ++word)
        sums = multiply_add<T>(sums, splat(factors[row][word]), words[word]);
      store(place, sums);
    }
  });
}

// As `multiply`, with a right operand of [depth, columns].
template <class T, class Sink>
void stream_transposed(Rows<const T> left, Rows<const T> right, Shape shape, Sink sink,
                       Workspace& workspace) {
  constexpr Index kMostColumns = kUnfinishedTiles * kPanelColumns;
  Tile* tiles = workspace.tiles.get();
  for (Index first = 0; first < shape.columns; first += kMostColumns) {
    const Shape block{shape.rows, std::min(kMostColumns, shape.columns - first), shape.depth};
    Lookahead lookahead(Operand<T>{right.from(0, first), true}, block.columns, block.depth);
    for (Index i = 0; i < kStreamAheadBytes; i += kCacheLine) lookahead.step();
    std::memset(tiles, 0, divide_up(block.columns, kPanelColumns) * sizeof(Tile));
    for (Index k = 0; k < block.depth; k += kStreamLines * kPerWord<T>)
      add_words(left, right.from(0, first), block, k, lookahead, tiles);
    for (Index column = 0; column < block.columns; column += kPanelColumns)
      sink.from(0, first + column)
          .write(tiles[column / kPanelColumns], block.rows,
                 std::min(kPanelColumns, block.columns - column));
  }
}

// out = leftᵀ · right, for a depth of at most kTileRows: a weight gradient.
template <class T, class Out, int Depth = kTileRows>
void stream_outer(Rows<const T> left, Rows<const T> right, Shape shape, Rows<Out> out) {
  if constexpr (Depth > 1)
    if (shape.depth < Depth) return stream_outer<T, Out, Depth - 1>(left, right, shape, out);
  const T* starts[Depth];
  for (int k = 0; k < Depth; ++k) starts[k] = right[k];
  for (Index row = 0; row < shape.rows; ++row) {
    Vec factors[Depth];
    for (int k = 0; k < Depth; ++k) factors[k] = splat(load(left[k] + row, 1)[0]);
    Out* line = out[row];
    for_each_vector(shape.columns, [&](Index column, Index count) __attribute__((always_inline)) {
      __builtin_prefetch(line + column + kStreamAheadBytes / sizeof(Out));
      Vec sums{};
      for (int k = 0; k < Depth; ++k) sums += factors[k] * load(starts[k] + column, count);
      store(line + column, sums, count);
    });
  }
}

}  // namespace moe
