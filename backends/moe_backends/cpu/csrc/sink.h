// A sink takes the finished tiles of a product.
#pragma once

#include "tile.h"

namespace moe {

// The usual one: rows = (Add ? rows : 0) + product + bias_scales[row] · bias.
template <class Out, class T, bool Add = false>
struct Destination {
  static constexpr bool kFitsRegisters = true;

  Rows<Out> rows;
  const T* bias = nullptr;
  const float* bias_scales = nullptr;

  Destination from(Index row, Index column) const {
    return {rows.from(row, column), bias ? bias + column : nullptr,
            bias_scales ? bias_scales + row : nullptr};
  }

  Destination of_group(Index group, Index lines) const {
    return {rows, bias ? bias + group * lines : nullptr, bias_scales};
  }

  MOE_INLINE void prefetch(Index height, Index width) const {
    prefetch_rows(rows, {0, height}, {0, width});
  }

  MOE_INLINE void write(const Tile& tile, Index height, Index width) const {
    bias ? write<true>(tile, height, width) : write<false>(tile, height, width);
  }

  template <bool WithBias>
  MOE_INLINE void write(const Tile& tile, Index height, Index width) const {
#pragma GCC unroll 8
    for (Index row = 0; row < height; ++row) {
      Out* out = rows[row];
      const float scale = bias_scales ? bias_scales[row] : 1.f;
      for_each_vector(std::min(width, kPanelColumns),
                      [&](Index column, Index count) __attribute__((always_inline)) {
                        Vec value = load(tile[row] + column);
                        if (WithBias) value += scale * load(bias + column, count);
                        if (Add) value += load(out + column, count);
                        store(out + column, value, count);
                      });
    }
  }
};

}  // namespace moe
