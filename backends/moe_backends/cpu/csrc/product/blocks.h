// A matrix product on one thread, cut into blocks for the caches.
//
// A microkernel computes it; registers.h and tiles.h have one each. It is a type with:
//
//   Words            what a word holds; see words.h
//   kStreamedRows    a product with at most so many tokens is streamed instead; see stream.h
//   kUsesMatrixUnit  if so, torch's products never replace it, and large gradients skip the caches
//   multiply(product, sink, workspace)
//                    gives the sink each sum. The order of its terms depends on the depth alone,
//                    so any split of the rows and columns over threads gives the same bits
//   peak(steps)      does arithmetic with no memory behind it, and returns the count of its
//                    multiplications and additions
#pragma once

#include "../matrix.h"

namespace moe {

// [row, column] = Σ left[row, k] · right[column, k]
template <class Left, class Right>
struct Product {
  Operand<Left> left;
  Operand<Right> right;
  Shape shape;
  Operand<Right> next = {};  // The right operand of this thread's next product, of the same size.
};

// Between the first and the last block of the depth, the fp32 sums wait in the workspace.
template <class Left, class Right>
struct Block : Product<Left, Right> {
  Shape next_shape;
  bool first, last;
};

// What one thread needs for its products. Only the pages that it uses are ever touched.
struct Workspace {
  static constexpr Index kPanelsWords = 256 * 1024, kStripWords = 128 * 1024;
  static constexpr Index kUnfinishedSums = 1024 * 1024;

  Buffer<float> panels{kPanelsWords}, strip{kStripWords}, unfinished{kUnfinishedSums};
  Buffer<float> decoded{0};  // For quantised weights; see `Team::reserve_decoded`.
  Index decoded_words = 0;
};

// The smallest multiple of `unit` that covers n in as few steps as `most` does.
inline Index even_step(Index n, Index most, Index unit) {
  most = most / unit * unit;
  return n <= most ? round_up(std::max<Index>(n, 1), unit)
                   : round_up(divide_up(n, divide_up(n, most)), unit);
}

// Calls work(block, its sink) for blocks of at most `step`, with the depth innermost.
template <class Left, class Right, class Sink, class Work>
void for_each_block(const Product<Left, Right>& product, Shape step, const Sink& sink, Work work) {
  const auto& [left, right, shape, next_product] = product;
  const auto shape_at = [&](Index row, Index column, Index k) {
    return Shape{std::min(step.rows, product.shape.rows - row),
                 std::min(step.columns, product.shape.columns - column),
                 std::min(step.depth, product.shape.depth - k)};
  };
  for (Index row = 0; row < shape.rows; row += step.rows)
    for (Index column = 0; column < shape.columns; column += step.columns)
      for (Index k = 0; k == 0 || k < shape.depth; k += step.depth) {
        const bool last = k + step.depth >= shape.depth;
        const Index next_column = last ? column + step.columns : column;
        const Index next_k = last ? 0 : k + step.depth;
        const bool done = next_column >= shape.columns;
        const Operand<Right> next = done ? next_product : right.from(next_column, next_k);
        work(Block<Left, Right>{{left.from(row, k), right.from(column, k), shape_at(row, column, k),
                                 next},
                                shape_at(row, done ? 0 : next_column, next_k),
                                k == 0,
                                last},
             sink.from(row, column));
      }
}

}  // namespace moe
