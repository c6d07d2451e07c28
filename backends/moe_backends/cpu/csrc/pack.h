// Copies an operand into the order, and the words, in which a register tile reads it.
#pragma once

#include "matrix.h"

namespace moe {

constexpr Index kPanelColumns = kTileVectors * kLanes;

template <class T>
constexpr Index words_in(Index depth) {
  return divide_up(depth, kPerWord<T>);
}

// Reads an operand as a matrix of words, laid out as the operand is stored.
template <class T, bool Transposed>
struct WordReader {
  // Pairs lie side by side in a row, or in two rows if the depth runs down the columns.
  static constexpr Index kRowsPerWord = Transposed ? kPerWord<T> : 1;
  static constexpr Index kColumnsPerWord = Transposed ? 1 : kPerWord<T>;
  static constexpr Index kSquareRows = kLanes * kRowsPerWord;
  static constexpr Index kSquareColumns = kLanes * kColumnsPerWord;

  // One vector of words. `rows` and `columns` say how many are left; the rest reads as zero.
  static MOE_INLINE Vec read(const T* const* row, Index column, Index rows, Index columns) {
    if (rows <= 0) return Vec{};
    if constexpr (kRowsPerWord == 2) {
      const Bits first = (Bits)load(row[0] + column, columns) >> 16;
      return (Vec)(rows > 1 ? first | (Bits)load(row[1] + column, columns) : first);
    } else if constexpr (kColumnsPerWord == 2) {
      return load_bytes<Vec>(row[0] + column, columns * sizeof(T));
    } else {
      return load(row[0] + column, columns);
    }
  }
};

// Copies [rows, columns] of `source`, a square of words at a time, transposed if Flip.
// place(i, j) is the address of word (i, j) of the copy, whose sizes are rounded up to kLanes.
template <class Reader, bool Flip, class T, class Place>
void copy_squares(Rows<const T> source, Index rows, Index columns, Place place) {
  constexpr Index kRows = Reader::kSquareRows, kColumns = Reader::kSquareColumns;
  for (Index row = 0, i = 0; row < rows; row += kRows, i += kLanes) {
    const T* starts[2 * kRows];  // These rows, then the next ones, which are fetched meanwhile.
    for (Index r = 0; r < 2 * kRows; ++r) starts[r] = source[std::min(row + r, rows - 1)];

    const auto copy = [&](Index column, Index rows_left,
                          Index columns_left) __attribute__((always_inline)) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) {
        const Index r = lane * Reader::kRowsPerWord;
        square[lane] = Reader::read(starts + r, column, rows_left - r, columns_left);
      }
      if (column * sizeof(T) % kCacheLine == 0)
        for (Index r = kRows; r < 2 * kRows; ++r) __builtin_prefetch(starts[r] + column);
      if (Flip) transpose(square);
      const Index j = column / Reader::kColumnsPerWord;
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane)
        store(Flip ? place(j + lane, i) : place(i + lane, j), square[lane]);
    };
    Index column = 0;
    if (row + kRows <= rows)
      for (; column + kColumns <= columns; column += kColumns) copy(column, kRows, kColumns);
    for (; column < columns; column += kColumns) copy(column, rows - row, columns - column);
  }
}

// The copy is [line, word], or [word, line] if Transposed.
template <bool Transposed, class T, class Place>
void pack(Operand<T> operand, Index lines, Index depth, Place place) {
  if (operand.transposed)
    copy_squares<WordReader<T, true>, !Transposed>(operand.rows, depth, lines, place);
  else
    copy_squares<WordReader<T, false>, Transposed>(operand.rows, lines, depth, place);
}

// The right operand of a product: panels of kPanelColumns lines, each [word, line].
struct Panels {
  float* data;
  Index words;  // A multiple of kLanes.

  float* starting_at(Index line) const { return data + line * words; }
};

template <class T>
void pack_right(Operand<T> right, Index lines, Index depth, Panels panels) {
  pack<true>(right, lines, depth, [panels](Index word, Index line) {
    const Index in_panel = line & (kPanelColumns - 1);
    return panels.starting_at(line - in_panel) + word * kPanelColumns + in_panel;
  });
}

// Points `starts` at the words of each line of the left operand, which is copied to `spare` only
// if its rows are not whole words already.
template <class T>
void find_left(Operand<T> left, Index lines, Index depth, Rows<float> spare, const float** starts) {
  const bool in_place =
      !left.transposed && sizeof(T) * kPerWord<T> == sizeof(float) && depth % kPerWord<T> == 0;
  if (!in_place)
    pack<false>(left, lines, depth,
                [data = spare.data, stride = spare.stride](Index line, Index word) {
                  return data + line * stride + word;
                });
  for (Index line = 0; line < lines; ++line)
    starts[line] = in_place ? reinterpret_cast<const float*>(left.rows[line]) : spare[line];
}

}  // namespace moe
