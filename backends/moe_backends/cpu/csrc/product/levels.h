// Looks codes of 4 bits up in a table of 16 levels, all exact in bf16.
//
// look_up(codes, words) takes eight codes in each lane. Of eight vectors of words, vector i gets
// the level of code i in fp32. Of four, it gets those of the codes i and i + 4, as a pair in bf16.
#pragma once

#include "../simd.h"

#ifdef __aarch64__
#include <arm_neon.h>
#endif

namespace moe {

constexpr int kLevels = 16;

using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));

#if defined(__AVX512F__)

// Within each 16 bytes, table[place], or 0 where the place is 128.
MOE_INLINE Bytes pick_bytes(Bytes table, Bytes places) {
  return (Bytes)_mm512_shuffle_epi8((__m512i)table, (__m512i)places);
}

// The permutations ignore the bits above a code: in pairs, because the table is there twice.
class LevelTable {
 public:
  explicit LevelTable(const float* levels) : singles_(load(levels)) {
    for (int i = 0; i < 2 * kLevels; ++i) halves_[i] = ((Bits)singles_)[i % kLevels] >> 16;
  }

  template <int Count>
  MOE_INLINE void look_up(Bits codes, Vec (&words)[Count]) const {
#pragma GCC unroll 8
    for (int i = 0; i < Count; ++i) {
      const __m512i places = (__m512i)(codes >> 4 * i);
      words[i] = Count == 8 ? (Vec)_mm512_permutexvar_ps(places, singles_)
                            : (Vec)_mm512_permutexvar_epi16(places, (__m512i)halves_);
    }
  }

 private:
  Vec singles_;
  Shorts halves_{};
};

#elif defined(__AVX2__) || (defined(__aarch64__) && !defined(MOE_EMULATE_AVX512))

// These two work within each 16 bytes.
#ifdef __AVX2__
MOE_INLINE Bytes pick_bytes(Bytes table, Bytes places) {
  return (Bytes)_mm256_shuffle_epi8((__m256i)table, (__m256i)places);
}
MOE_INLINE Bits zip_bytes(Bytes a, Bytes b, bool upper) {
  return (Bits)(upper ? _mm256_unpackhi_epi8((__m256i)a, (__m256i)b)
                      : _mm256_unpacklo_epi8((__m256i)a, (__m256i)b));
}
#else
MOE_INLINE Bytes pick_bytes(Bytes table, Bytes places) { return vqtbl1q_u8(table, places); }
MOE_INLINE Bits zip_bytes(Bytes a, Bytes b, bool upper) {
  return (Bits)(upper ? vzip2q_u8(a, b) : vzip1q_u8(a, b));
}
#endif

// The two bytes of a level are looked up apart.
class LevelTable {
 public:
  explicit LevelTable(const float* levels) {
    for (int i = 0; i < 4 * kLanes; ++i) {
      const uint32_t level = ((Bits)splat(levels[i % kLevels]))[0];
      high_[i] = level >> 24, low_[i] = level >> 16;
      even_then_odd_[i] = i % 8 * 2 + i / 8 % 2;
    }
  }

  MOE_INLINE void look_up(Bits codes, Vec (&words)[8]) const {
    codes = (Bits)pick_bytes((Bytes)codes, even_then_odd_);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const Bytes places = (Bytes)(codes >> i % 2 * 4 & 0x0f0f0f0f);
      const Bits pairs = zip_bytes(pick_bytes(low_, places), pick_bytes(high_, places), i / 2);
      words[i] = (Vec)(pairs << 16), words[i + 4] = (Vec)(pairs & 0xffff0000);
    }
  }

 private:
  Bytes high_{}, low_{}, even_then_odd_{};
};

#else

class LevelTable {
 public:
  explicit LevelTable(const float* levels) : levels_(levels) {}

  template <int Count>
  MOE_INLINE void look_up(Bits codes, Vec (&words)[Count]) const {
#pragma GCC unroll 8
    for (int i = 0; i < Count; ++i) {
      words[i] = gather(codes >> 4 * i, EachLane{});
      if (Count == 4)
        words[i] = (Vec)((Bits)words[i] >> 16 | (Bits)gather(codes >> 4 * (i + 4), EachLane{}));
    }
  }

 private:
  template <int... Lane>
  MOE_INLINE Vec gather(Bits places, std::integer_sequence<int, Lane...>) const {
    return Vec{levels_[places[Lane] % kLevels]...};
  }

  const float* levels_;
};

#endif

}  // namespace moe
