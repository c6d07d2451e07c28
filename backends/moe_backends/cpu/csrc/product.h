// A matrix product on one thread, blocked for the caches.
#pragma once

#include "sink.h"

namespace moe {

constexpr Index kBlockWords = 512;          // Along the depth: a tile's left rows stay in L1.
constexpr Index kPanelsWords = 128 * 1024;  // The packed right operand stays in L2.
constexpr Index kPanelsWordsPerRow = 768;   // With few rows it is smaller: see `multiply`.
constexpr Index kStripRows = 96;            // Left rows that are packed at a time.
constexpr Index kUnfinishedTiles = 1024 * 1024 / (kTileRows * kPanelColumns);

// What one thread needs for its products. Only the pages that it uses are ever touched.
struct Workspace {
  Buffer<float> panels{kPanelsWords};
  ScratchRows<float> strip{kStripRows, kBlockWords};
  Buffer<Tile> tiles{kUnfinishedTiles};
};

// Multiplies one block whose right operand fits the panels. Between the first and the last block
// of the depth, the fp32 sums wait in the workspace.
template <class T, class Sink>
void multiply_block(Operand<T> left, Operand<T> right, Shape shape, bool first, bool last,
                    Sink sink, Lookahead next_block, Workspace& workspace) {
  const Index words = words_in<T>(shape.depth);
  const Panels panels{workspace.panels.get(), round_up(words, kLanes)};
  pack_right(right, shape.columns, shape.depth, panels);

  Tile* tile = workspace.tiles.get();
  for (Index strip = 0; strip < shape.rows; strip += kStripRows) {
    const Index strip_rows = std::min(kStripRows, shape.rows - strip);
    const float* starts[kStripRows];
    find_left(left.from(strip), strip_rows, shape.depth, workspace.strip.rows(), starts);

    for (Index row = 0; row < strip_rows; row += kTileRows) {
      const Index height = std::min<Index>(kTileRows, strip_rows - row);
      const Index next = strip + row + kTileRows;
      if (!left.transposed)  // Once it has a row's start, the processor fetches the rest.
        prefetch_rows(left.rows, {next, std::min(shape.rows, next + kTileRows)}, {0, 64});
      for (Index column = 0; column < shape.columns; column += kPanelColumns) {
        const Index width = std::min(kPanelColumns, shape.columns - column);
        const auto target = sink.from(strip + row, column);
        // A weight gradient goes to cold memory, and its tiles may be too shallow to wait in.
        if (last) target.from(left.transposed ? 2 * kTileRows : 0, 0).prefetch(height, width);
        const float* panel = panels.starting_at(column);
        if constexpr (Sink::kFitsRegisters)
          if (first && last && height * width == kTileRows * kPanelColumns) {
            multiply_whole_tile<T>(starts + row, panel, words, next_block, target);
            continue;
          }
        tile_kernel<T>(height, width)(starts + row, panel, words, !first, next_block, *tile);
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
// `next` is the right operand of this thread's next product, with the same columns and depth.
template <class T, class Sink>
void multiply(Operand<T> left, Operand<T> right, Shape shape, Sink sink, Workspace& workspace,
              Operand<T> next = {}) {
  // A transposed left operand is packed again for each block of columns, so those are made wider.
  const Index most_words = left.transposed ? kBlockWords / 2 : kBlockWords;
  const Index depth_step = even_step(shape.depth, most_words * kPerWord<T>, kLanes * kPerWord<T>);
  // With few rows the blocks are small, so that the next one fits the cache beside this one.
  const Index panels_words = left.transposed ? kPanelsWords
                                             : std::clamp<Index>(shape.rows * kPanelsWordsPerRow,
                                                                 kPanelsWords / 4, kPanelsWords);
  const Index column_step =
      even_step(shape.columns, panels_words / words_in<T>(depth_step), kPanelColumns);
  const Index rows_that_can_wait = kUnfinishedTiles / (column_step / kPanelColumns) * kTileRows;
  const Index row_step =
      shape.depth <= depth_step ? shape.rows : even_step(shape.rows, rows_that_can_wait, kTileRows);
  const auto lookahead = [&](Index column, Index k) {
    if (k >= shape.depth) k = 0, column += column_step;
    const bool done = column >= shape.columns;
    return Lookahead(done ? next : right.from(column, k),
                     std::min(column_step, shape.columns - (done ? 0 : column)),
                     std::min(depth_step, shape.depth - k));
  };

  for (Index row = 0; row < shape.rows; row += row_step)
    for (Index column = 0; column < shape.columns; column += column_step)
      for (Index k = 0; k == 0 || k < shape.depth; k += depth_step) {
        const Shape block{std::min(row_step, shape.rows - row),
                          std::min(column_step, shape.columns - column),
                          std::min(depth_step, shape.depth - k)};
        multiply_block(left.from(row, k), right.from(column, k), block, k == 0,
                       k + depth_step >= shape.depth, sink.from(row, column),
                       lookahead(column, k + depth_step), workspace);
      }
}

}  // namespace moe
