// Quantised weights in the grouped products. A few tokens meet the codes in registers. For more,
// a panel of weights at a time is written out, and the microkernel takes that.
#pragma once

#include "grouped.h"
#include "product/decode.h"

namespace moe {

struct Coded;

template <>
struct Stack<const Coded> {
  CodedLines all;
  Index lines, depth;
  bool transposed;

  CodedLines stored(Index group) const { return all.from(group * (transposed ? depth : lines)); }

  // So many lines stay in the second-level cache, beside the microkernel's copy of them.
  Index panel_lines() const {
    constexpr Index kPanelWeights = 128 * 1024;
    const Index unit = transposed ? kMostChunkCodes : kPanelColumns;
    return std::max<Index>(kPanelWeights / std::max<Index>(depth, 1) / unit, 1) * unit;
  }

  // A row of the panel has room for a chunk's overhang at each end.
  template <class T>
  Index panel_stride() const {
    return spread_stride<T>((transposed ? panel_lines() : depth) + 2 * kMostChunkCodes);
  }
};

// For a panel, or for a few tokens and their sums.
inline void make_room(Team& team, Stack<const Coded> weights) {
  team.reserve_decoded((weights.transposed ? weights.depth : weights.panel_lines()) *
                           weights.panel_stride<float>() +
                       kMostStreamedRows * round_up(weights.lines, kPanelColumns));
}

template <class Token, class Sink>
void multiply_group(Groups groups, Index group, Rows<const Token> input, Stack<const Coded> weights,
                    Range rows, Range columns, Sink sink, Workspace& workspace) {
  using Kernel = Microkernel<Token, Token>;
  if (rows.size() <= 0) return;
  const Rows<const Token> tokens = input.from(rows.begin);
  const CodedLines codes = weights.stored(group);
  const Sink target = sink.of_group(group, weights.lines).from(rows.begin, 0);
  const Index height = rows.size(), depth = weights.depth;

  // By the whole group's rows, so that the threads' shares change no bit.
  const bool few = groups.rows_of(group).size() <= kMostStreamedRows;
  if (few && !weights.transposed && can_stream(codes.coding)) {
    const Rows<float> arranged{workspace.decoded.get(), weights.panel_stride<float>()};
    auto* sums = reinterpret_cast<StreamedSums*>(arranged[kMostStreamedRows]);
    with_decoder<typename Kernel::Words, 8>(codes.coding, [&](auto decoder) {
      arrange_tokens<decltype(decoder)>(tokens, height, depth, arranged);
      stream_codes(decoder, arranged, codes.from(columns.begin), {height, columns.size(), depth},
                   sums);
    });
    for (Index column = columns.begin; column < columns.end; column += kPanelColumns)
      write_streamed(target.from(0, column), *sums++, height,
                     std::min(kPanelColumns, columns.end - column));
    return;
  }

  const Rows<Token> panel{reinterpret_cast<Token*>(workspace.decoded.get()),
                          weights.panel_stride<Token>()};
  for (Index column = columns.begin; column < columns.end; column += weights.panel_lines()) {
    const Index width = std::min(weights.panel_lines(), columns.end - column);
    const Index overhang = weights.transposed ? column % kMostChunkCodes : 0;
    if (weights.transposed)
      decode_panel(codes, depth, {column - overhang, column + width}, panel);
    else
      decode_panel(codes.from(column), width, {0, depth}, panel);
    const Operand<Token> right{panel.from(0, overhang), weights.transposed};
    Kernel::multiply(Product<Token, Token>{{tokens}, right, {height, width, depth}},
                     target.from(0, column), workspace);
  }
}

}  // namespace moe
