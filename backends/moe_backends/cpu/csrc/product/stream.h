// Products with a few tokens, as in decoding. Memory sets their pace, so nothing is packed: the
// weights, or their gradient, are passed over once, in the order in which they lie.
#pragma once

#include "blocks.h"
#include "prefetch.h"
#include "words.h"

namespace moe {

constexpr int kMostStreamedRows = 6;
constexpr int kStreamLines = 4, kStreamRows = kPanelVectors == 4 ? 3 : 2;

using StreamedSums = PanelRow[kMostStreamedRows];

// Fetches weights as one stream, which on AMD is up to a third faster than a stream for each line.
struct InOrder {
  static constexpr Index kLeadBytes = 12 * 1024;

  static MOE_INLINE void fetch(const void* address) { __builtin_prefetch(address); }
};

struct AcrossPages {
  static constexpr Index kLeadBytes = 40 * 1024;

  static MOE_INLINE void fetch(const void* address) { prefetch_far(across_pages(address)); }
};

// sums[row][line] = left[row] · right[line]. Meanwhile it fetches the memory from `ahead` on.
template <class Words, class Fetch, int Height, class Left, class Right>
MOE_INLINE void dot_lines(Rows<const Left> left, const Right* const* right, Index depth,
                          const Right* ahead, PanelRow* sums, Index column) {
  using LeftReader = WordReader<Words, Left, false>;
  using RightReader = WordReader<Words, Right, false>;
  constexpr Index kStep = RightReader::kSquareColumns;
  const Left* starts[Height];
  for (int row = 0; row < Height; ++row) starts[row] = left[row];
  Vec dots[Height][kStreamLines] = {};
  const auto add = [&](Index k, Index count) MOE_INLINE_LAMBDA {
#pragma GCC unroll 4
    for (int line = 0; line < kStreamLines; ++line) {
      Fetch::fetch(ahead + kStreamLines * k + line * kStep);
      const Vec words = RightReader::read(right + line, k, 1, count);
#pragma GCC unroll 4
      for (int row = 0; row < Height; ++row)
        dots[row][line] = Words::multiply_add(dots[row][line],
                                              LeftReader::read(starts + row, k, 1, count), words);
    }
  };
  Index k = 0;
  for (; k + kStep <= depth; k += kStep) add(k, kStep);
  if (k < depth) add(k, depth - k);
#pragma GCC unroll 4
  for (int row = 0; row < Height; ++row)
#pragma GCC unroll 4
    for (int line = 0; line < kStreamLines; ++line)
      sums[row][column + line] = sum_lanes(dots[row][line]);
}

// The sums of the `width` columns from `first` on.
template <class Words, class Fetch, class Left, class Right>
MOE_OUTLINE void stream_panel(const Product<Left, Right>& product, Index first, Index width,
                              StreamedSums& sums) {
  const Rows<const Left> left = product.left.rows;
  const Rows<const Right> right = product.right.rows;
  const auto [height, columns, depth] = product.shape;
  const Index lead =
      std::max<Index>(Fetch::kLeadBytes / sizeof(Right), kStreamLines * right.stride);
  for (Index column = 0; column < width; column += kStreamLines) {
    const Right* lines[kStreamLines];
    for (int line = 0; line < kStreamLines; ++line)
      lines[line] = right[first + std::min(column + line, width - 1)];
    const Right* ahead = lines[0] + lead;
    if (ahead >= right[columns] && product.next.rows.data)
      ahead = product.next.rows.data + (ahead - right[columns]);
    Index row = 0;
    for (; row + kStreamRows <= height; row += kStreamRows)
      dot_lines<Words, Fetch, kStreamRows>(left.from(row), lines, depth, ahead, sums + row, column);
    for (; row < height; ++row)
      dot_lines<Words, Fetch, 1>(left.from(row), lines, depth, ahead, sums + row, column);
  }
}

// One copy of a sink's code serves every streamed product.
template <class Sink>
MOE_OUTLINE void write_streamed(const Sink& sink, const StreamedSums& sums, Index height,
                                Index width) {
  sink.write(sums, height, width);
}

// For a right operand of [columns, depth].
template <class Words, class Left, class Right, class Sink>
void stream_lines(const Product<Left, Right>& product, Sink sink) {
  const Shape shape = product.shape;
  StreamedSums sums{};
  for (Index column = 0; column < shape.columns; column += kPanelColumns) {
    const Index width = std::min(kPanelColumns, shape.columns - column);
    if (prefers_many_pages())
      stream_panel<Words, AcrossPages>(product, column, width, sums);
    else
      stream_panel<Words, InOrder>(product, column, width, sums);
    write_streamed(sink.from(0, column), sums, shape.rows, width);
  }
}

// sums += left[:, k:] · right[k:, :], for the next kStreamLines words of the depth.
template <class Words, class Left, class Right>
MOE_INLINE void add_words(Rows<const Left> left, Rows<const Right> right, Shape shape, Index k,
                          Lookahead& lookahead, bool many_pages, StreamedSums* panels) {
  constexpr Index kDepth = kStreamLines * Words::kPerWord;
  const Index depth = std::min(kDepth, shape.depth - k);
  float factors[kMostStreamedRows][kLanes];
  for (Index row = 0; row < shape.rows; ++row) {
    const Left* start = left[row];
    store(factors[row], WordReader<Words, Left, false>::read(&start, k, 1, depth));
  }
  const Right* starts[kDepth];
  for (Index i = 0; i < kDepth; ++i) starts[i] = right[k + std::min(i, depth - 1)];

  for_each_vector(shape.columns, [&](Index column, Index count) MOE_INLINE_LAMBDA {
    for (Index i = 0; i < kDepth * kLanes; i += kCacheLine / sizeof(Right))
      lookahead.step(many_pages);
    Vec words[kStreamLines];
    for (Index word = 0, i = 0; word < kStreamLines; ++word, i += Words::kPerWord)
      words[word] = WordReader<Words, Right, true>::read(starts + i, column, depth - i, count);
    for (Index row = 0; row < shape.rows; ++row) {
      float* place = panels[column / kPanelColumns][row] + column % kPanelColumns;
      Vec sums = load(place);
      for (Index word = 0; word < kStreamLines; ++word)
        sums = Words::multiply_add(sums, splat(factors[row][word]), words[word]);
      store(place, sums);
    }
  });
}

// For a right operand of [depth, columns].
template <class Words, class Left, class Right, class Sink>
void stream_transposed(const Product<Left, Right>& product, Sink sink, Workspace& workspace) {
  constexpr Index kMostColumns =
      Workspace::kUnfinishedSums / (kMostStreamedRows * kPanelColumns) * kPanelColumns;
  const Shape shape = product.shape;
  auto* panels = reinterpret_cast<StreamedSums*>(workspace.unfinished.get());
  for (Index first = 0; first < shape.columns; first += kMostColumns) {
    const Shape block{shape.rows, std::min(kMostColumns, shape.columns - first), shape.depth};
    const Operand<Right> right = product.right.from(first);
    Lookahead lookahead(right, block.columns, block.depth);
    const bool many_pages = prefers_many_pages() && block.columns == right.rows.stride;
    const Index bytes_at_once = kStreamLines * Words::kPerWord * block.columns * sizeof(Right);
    const Index lead = many_pages ? AcrossPages::kLeadBytes + bytes_at_once : InOrder::kLeadBytes;
    for (Index i = 0; i < lead; i += kCacheLine) lookahead.step(many_pages);
    std::memset(panels, 0, divide_up(block.columns, kPanelColumns) * sizeof(StreamedSums));
    for (Index k = 0; k < block.depth; k += kStreamLines * Words::kPerWord)
      add_words<Words>(product.left.rows, right.rows, block, k, lookahead, many_pages, panels);
    for (Index column = 0; column < block.columns; column += kPanelColumns)
      write_streamed(sink.from(0, first + column), panels[column / kPanelColumns], block.rows,
                     std::min(kPanelColumns, block.columns - column));
  }
}

// As a microkernel's `multiply`, for at most kMostStreamedRows rows that are not transposed.
template <class Words, class Left, class Right, class Sink>
void stream(const Product<Left, Right>& product, Sink sink, Workspace& workspace) {
  product.right.transposed ? stream_transposed<Words>(product, sink, workspace)
                           : stream_lines<Words>(product, sink);
}

// out = leftᵀ · right, for a depth of at most kMostStreamedRows: a weight gradient.
template <class T, class Out, int Depth = kMostStreamedRows>
void stream_outer(Rows<const T> left, Rows<const T> right, Shape shape, Rows<Out> out) {
  if constexpr (Depth > 1)
    if (shape.depth < Depth) return stream_outer<T, Out, Depth - 1>(left, right, shape, out);
  const T* starts[Depth];
  for (int k = 0; k < Depth; ++k) starts[k] = right[k];
  for (Index row = 0; row < shape.rows; ++row) {
    Vec factors[Depth];
    for (int k = 0; k < Depth; ++k) factors[k] = splat(load(left[k] + row, 1)[0]);
    Out* line = out[row];
    for_each_vector(shape.columns, [&](Index column, Index count) MOE_INLINE_LAMBDA {
      __builtin_prefetch(line + column + InOrder::kLeadBytes / sizeof(Out));
      Vec sums{};
      for (int k = 0; k < Depth; ++k) sums += factors[k] * load(starts[k] + column, count);
      store(line + column, sums, count);
    });
  }
}

}  // namespace moe
