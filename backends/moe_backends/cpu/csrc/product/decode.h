// The two uses of a decoder: streaming codes past a few tokens, and writing out a panel of weights.
#pragma once

#include "codes.h"
#include "stream.h"

namespace moe {

constexpr Index kMostChunkCodes = 8 * kLanes;
constexpr Index kCodesLead = 2048, kScalesLead = 256;  // How many bytes ahead a stream is fetched.

// Streaming takes bytes in chunks of that size, which must not be more than a block.
inline bool can_stream(const Coding& coding) {
  return coding.kind == Coding::kTable || coding.block >= kMostChunkCodes;
}

// Copies the tokens to `arranged`, in the order of the decoder's chunks, with zeros at the end.
template <class Decoder, class T>
void arrange_tokens(Rows<const T> tokens, Index height, Index depth, Rows<float> arranged) {
  for (Index row = 0; row < height; ++row) {
    float* words = arranged[row];
    for (Index k = 0; k < depth; k += Decoder::kCodes) {
      Vec values[Decoder::kCodes / kLanes];
      for (Index at = 0; at < Decoder::kCodes; at += kLanes)
        values[at / kLanes] = k + at < depth ? load(tokens[row] + k + at, depth - k - at) : Vec{};
      Decoder::arrange(values);
      for (int i = 0; i < Decoder::kVectors; ++i, words += kLanes) store(words, values[i]);
    }
  }
}

// Lane `line` of sums[row] = tokens[row] · lines[line]
template <int Height, class Decoder>
MOE_INLINE void dot_codes(const Decoder& decoder, Rows<const float> tokens, const CodedLine* lines,
                          Index depth, Vec* sums) {
  using Words = typename Decoder::Words;
  constexpr int kChain = 4;  // With longer chains of sums, the processor waits for them.
  const float* words = tokens.data;
  Vec dots[Height][kStreamLines] = {};
  const auto add = [&](Index k, Index count) MOE_INLINE_LAMBDA {
#pragma GCC unroll 4
    for (int line = 0; line < kStreamLines; ++line) {
      for (Index at = 0; at < Decoder::kCodes * Decoder::kBits / 8; at += kCacheLine)
        __builtin_prefetch(lines[line].codes + k / (8 / Decoder::kBits) + at + kCodesLead);
      const auto chunk = decoder.read(lines[line], k, count);
#pragma GCC unroll 4
      for (int row = 0; row < Height; ++row)
#pragma GCC unroll 4
        for (int first = 0; first < Decoder::kVectors; first += kChain) {
          Vec sum = -Vec{};  // Adding to minus zero changes nothing, so the compiler leaves it out.
#pragma GCC unroll 8
          for (int i = first; i < first + kChain; ++i)
            sum = Words::multiply_add(sum, load(words + row * tokens.stride + i * kLanes),
                                      chunk.words[i]);
          dots[row][line] += sum * chunk.scales;
        }
    }
    words += Decoder::kVectors * kLanes;
  };
  Index k = 0;
  for (; k + Decoder::kCodes <= depth; k += Decoder::kCodes) add(k, Decoder::kCodes);
  if (k < depth) add(k, depth - k);
#pragma GCC unroll 4
  for (int row = 0; row < Height; ++row) sums[row] = Decoder::kUnit * sum_lanes_of_four(dots[row]);
}

// The sums of a few tokens. It takes one line from each quarter of the weights at a time, since
// four runs of memory come a fifth faster than one.
template <class Decoder>
MOE_OUTLINE void stream_codes(Decoder decoder, Rows<const float> tokens, CodedLines weights,
                              Shape shape, StreamedSums* panels) {
  const Index quarter = divide_up(shape.columns, kStreamLines);
  for (Index step = 0; step < quarter; ++step) {
    size_t columns[kStreamLines];
    CodedLine lines[kStreamLines];
    for (int line = 0; line < kStreamLines; ++line) {
      columns[line] = std::min(line * quarter + step, shape.columns - 1);
      lines[line] = weights[columns[line]];
      for (Index at = 0; at < weights.scale_bytes; at += kCacheLine)
        __builtin_prefetch(static_cast<const char*>(lines[line].scales) + at + kScalesLead);
    }
    Vec sums[kMostStreamedRows];
    Index row = 0;
    for (; row + 2 <= shape.rows; row += 2)
      dot_codes<2>(decoder, tokens.from(row), lines, shape.depth, sums + row);
    if (row < shape.rows) dot_codes<1>(decoder, tokens.from(row), lines, shape.depth, sums + row);
    for (row = 0; row < shape.rows; ++row)
      for (int line = 0; line < kStreamLines; ++line)
        panels[columns[line] / kPanelColumns][row][columns[line] % kPanelColumns] = sums[row][line];
  }
}

// Writes out the `columns` of the first `height` lines, in whole chunks. They begin with a chunk.
template <class T>
MOE_OUTLINE void decode_panel(CodedLines weights, Index height, Range columns, Rows<T> panel) {
  constexpr Index kLinesAhead = 8;
  with_decoder<Singles, 2>(weights.coding, [&](const auto decoder) MOE_INLINE_LAMBDA {
    using Decoder = decltype(decoder);
    for (Index row = 0; row < height; ++row) {
      const CodedLine line = weights[row];
      const uint8_t* ahead = weights[row + kLinesAhead].codes;
      T* out = panel[row];
      const auto write = [&](Index k, Index count) MOE_INLINE_LAMBDA {
        __builtin_prefetch(ahead + k * Decoder::kBits / 8);
        auto chunk = decoder.read(line, k, count);
        for (Vec& values : chunk.words) values *= Decoder::kUnit * chunk.scales;
        Decoder::restore(chunk.words);
        for (const Vec& values : chunk.words) store(out, values), out += kLanes;
      };
      Index k = columns.begin;
      for (; k + Decoder::kCodes <= columns.end; k += Decoder::kCodes) write(k, Decoder::kCodes);
      if (k < columns.end) write(k, columns.end - k);
    }
  });
}

}  // namespace moe
