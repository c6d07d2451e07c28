// A matrix product on one thread, blocked for the caches.
#pragma once

#include "tile.h"

namespace moe {

constexpr Index kBlockWords = 512;          // Along the depth: a tile's left rows stay in L1.
constexpr Index kPanelsWords = 128 * 1024;  // The packed right operand stays in L2.
constexpr Index kStripRows = 96;            // Left rows that are packed at a time.
constexpr Index kUnfinishedTiles = 1024 * 1024 / (kTileRows * kPanelColumns);

// What one thread needs for its products. Only the pages that it uses are ever touched.
struct Workspace {
  Buffer<float> panels{kPanelsWords};
  ScratchRows<float> strip{kStripRows, kBlockWords};
  Buffer<Tile> tiles{kUnfinishedTiles};
};

// Fetches a block ahead of its use. Gathered rows lie anywhere, so the processor cannot guess them.
template <class T>
MOE_INLINE void prefetch_rows(Rows<T> rows, Range which, Range columns) {
  for (Index row = which.begin; row < which.end; ++row)
    for (Index column = columns.begin; column < columns.end; column += kCacheLine / sizeof(T))
      __builtin_prefetch(rows[row] + column);
}

// A sink takes the finished tiles of a product. This is the usual one:
// rows = (add ? rows : 0) + product + bias_scales[row] · bias.
template <class Out, class T>
struct Destination {
  Rows<Out> rows;
  const T* bias = nullptr;
  const float* bias_scales = nullptr;
  bool add = false;

  Destination from(Index row, Index column) const {
    return {rows.from(row, column), bias ? bias + column : nullptr,
            bias_scales ? bias_scales + row : nullptr, add};
  }

  Destination of_group(Index group, Index lines) const {
    return {rows, bias ? bias + group * lines : nullptr, bias_scales, add};
  }

  MOE_INLINE void prefetch(Index height, Index width) const {
    prefetch_rows(rows, {0, height}, {0, width});
  }

  MOE_INLINE void write(const Tile& tile, Index height, Index width) const {
    for (Index row = 0; row < height; ++row) {
      Out* out = rows[row];
      const float scale = bias_scales ? bias_scales[row] : 1.f;
      for_each_vector(width, [&](Index column, Index count) {
        Vec value = load(tile[row] + column);
        if (bias) value += scale * load(bias + column, count);
        if (add) value += load(out + column, count);
        store(out + column, value, count);
      });
    }
  }
};

struct Shape {
  Index rows, columns, depth;
};

// Multiplies one block whose right operand fits the panels. Between the first and the last block
// of the depth, the fp32 sums wait in the workspace.
template <class T, class Sink>
void multiply_block(Operand<T> left, Operand<T> right, Shape shape, bool first, bool last,
                    Sink sink, Workspace& workspace) {
  const Index words = words_in<T>(shape.depth);
  const Panels panels{workspace.panels.get(), round_up(words, kLanes)};
  pack_right(right, shape.columns, shape.depth, panels);

  const Index panel_count = divide_up(shape.columns, kPanelColumns);
  Tile* tile = workspace.tiles.get();
  for (Index strip = 0; strip < shape.rows; strip += kStripRows) {
    const Index strip_rows = std::min(kStripRows, shape.rows - strip);
    const float* starts[kStripRows];
    find_left(left.from(strip), strip_rows, shape.depth, workspace.strip.rows(), starts);

    for (Index row = 0; row < strip_rows; row += kTileRows) {
      const Index height = std::min<Index>(kTileRows, strip_rows - row);
      const Index next = strip + row + kTileRows;
      const Range next_rows{next, std::min(shape.rows, next + kTileRows)};
      for (Index column = 0; column < shape.columns; column += kPanelColumns) {
        const Index width = std::min(kPanelColumns, shape.columns - column);
        const auto target = sink.from(strip + row, column);
        if (last) target.prefetch(height, width);
        if (!left.transposed)  // A share of the next tile's rows with each panel.
          prefetch_rows(left.rows, next_rows,
                        piece(shape.depth, column / kPanelColumns, panel_count, 32));
        tile_kernel<T>(height, width)(starts + row, panels.starting_at(column), words, !first,
                                      *tile);
        if (last) target.write(*tile, height, width);
        if (!(first && last)) ++tile;
      }
    }
  }
}

// The smallest multiple of `unit` that covers n in as few steps as `most` does.
inline Index even_step(Index n, Index most, Index unit) {
  most = most / unit * unit;
  return n <= most ? round_up(std::max<Index>(n, 1), unit)
                   : round_up(divide_up(n, divide_up(n, most)), unit);
}

// sink[row, column] = Σ left[row, k] · right[column, k]. The order of each sum depends on
// the depth alone, so any split of the rows and columns over threads gives the same bits.
template <class T, class Sink>
void multiply(Operand<T> left, Operand<T> right, Shape shape, Sink sink, Workspace& workspace) {
  // A transposed left operand is packed again for each block of columns, so those are made wider.
  const Index most_words = left.transposed ? kBlockWords / 2 : kBlockWords;
  const Index depth_step = even_step(shape.depth, most_words * kPerWord<T>, kLanes * kPerWord<T>);
  const Index column_step =
      even_step(shape.columns, kPanelsWords / words_in<T>(depth_step), kPanelColumns);
  const Index rows_that_can_wait = kUnfinishedTiles / (column_step / kPanelColumns) * kTileRows;
  const Index row_step =
      shape.depth <= depth_step ? shape.rows : even_step(shape.rows, rows_that_can_wait, kTileRows);

  for (Index row = 0; row < shape.rows; row += row_step)
    for (Index column = 0; column < shape.columns; column += column_step)
      for (Index k = 0; k == 0 || k < shape.depth; k += depth_step) {
        const Shape block{std::min(row_step, shape.rows - row),
                          std::min(column_step, shape.columns - column),
                          std::min(depth_step, shape.depth - k)};
        multiply_block(left.from(row, k), right.from(column, k), block, k == 0,
                       k + depth_step >= shape.depth, sink.from(row, column), workspace);
      }
}

}  // namespace moe
