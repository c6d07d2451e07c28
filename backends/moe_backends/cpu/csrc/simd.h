// All that depends on the instruction set. The compiler's flags pick one; see setup.py.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define MOE_INLINE inline __attribute__((always_inline))

namespace moe {

using Index = int64_t;

// A register tile is kTileRows by kTileVectors vectors: three quarters of the registers.
constexpr int kTileRows = 6;
#if defined(__AVX512F__)
constexpr int kLanes = 16, kTileVectors = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileVectors = 2;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kTileVectors = 4;
#else
constexpr int kLanes = 4, kTileVectors = 2;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

struct BFloat16 {
  uint16_t bits;
};

// Products read 32-bit words. A word is one fp32 value, or two bf16 values that are neighbours
// along the depth where the processor can multiply such pairs.
template <class T>
constexpr int kPerWord = 1;
#ifdef __AVX512BF16__
template <>
constexpr int kPerWord<BFloat16> = 2;
#endif

MOE_INLINE Vec splat(float value) { return value - Vec{}; }

// sums + a · b, word by word.
template <class T>
MOE_INLINE Vec multiply_add(Vec sums, Vec a, Vec b) {
#ifdef __AVX512BF16__
  if constexpr (kPerWord<T> == 2) return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
#endif
  return sums + a * b;
}

// The first `bytes` of a vector, and zeros after them.
template <class V>
MOE_INLINE V load_bytes(const void* from, Index bytes) {
  V value;
  if (bytes >= Index{sizeof(V)}) {
    std::memcpy(&value, from, sizeof(V));
    return value;
  }
#ifdef __AVX512F__
  const __m512i loaded = _mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, from);
  std::memcpy(&value, &loaded, sizeof(V));
  return value;
#else
  V part{};
  std::memcpy(&part, from, bytes);
  return part;
#endif
}

template <class V>
MOE_INLINE void store_bytes(void* to, V value, Index bytes) {
  if (bytes >= Index{sizeof(V)}) {
    std::memcpy(to, &value, sizeof(V));
    return;
  }
#ifdef __AVX512F__
  __m512i whole{};
  std::memcpy(&whole, &value, sizeof(V));
  _mm512_mask_storeu_epi8(to, (uint64_t{1} << bytes) - 1, whole);
#else
  const V part = value;
  std::memcpy(to, &part, bytes);
#endif
}

MOE_INLINE Bits widen(Halves halves) {
#if defined(__AVX512F__)
  return (Bits)_mm512_cvtepu16_epi32((__m256i)halves);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)halves);
#else
  return __builtin_convertvector(halves, Bits);
#endif
}

// To the nearest bf16, ties to even.
MOE_INLINE Halves round_to_bfloat16(Vec value) {
#ifdef __AVX512BF16__
  return (Halves)_mm512_cvtneps_pbh(value);
#else
  const Bits bits = (Bits)value;
  const Bits rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector(value == value ? rounded : Bits{} + 0x7fc0, Halves);
#endif
}

// Bit i is set if lane i is at least 0, as -0 is and NaN is not.
MOE_INLINE uint32_t lanes_at_least_zero(Vec value) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(value, Vec{}, _CMP_GE_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((Vec)(value >= 0));
#else
  const Bits bits = (Bits)(value >= 0) & Bits{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

// Loads and stores touch min(count, kLanes) elements, and convert to and from fp32.
MOE_INLINE Vec load(const float* from, Index count = kLanes) {
  return load_bytes<Vec>(from, 4 * count);
}
MOE_INLINE Vec load(const BFloat16* from, Index count = kLanes) {
  return (Vec)(widen(load_bytes<Halves>(from, 2 * count)) << 16);
}
MOE_INLINE void store(float* to, Vec value, Index count = kLanes) {
  store_bytes(to, value, 4 * count);
}
MOE_INLINE void store(BFloat16* to, Vec value, Index count = kLanes) {
  store_bytes(to, round_to_bfloat16(value), 2 * count);
}

// Calls work(column, count) for each vector of a row. All counts but the last are a constant,
// which takes the tests out of the loads and stores.
template <class Work>
MOE_INLINE void for_each_vector(Index columns, Work work) {
  Index column = 0;
  for (; column + kLanes <= columns; column += kLanes) work(column, kLanes);
  if (column < columns) work(column, columns - column);
}

// a[First], b[First], a[First + 1], b[First + 1], ...
template <int First, int... Lane>
MOE_INLINE Vec zip(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Bits{(First + Lane / 2 + Lane % 2 * kLanes)...});
#endif
}

template <class Combine>
MOE_INLINE float reduce_lanes(Vec value, Combine combine) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
  for (int round = 0; round < __builtin_ctz(kLanes); ++round)
    value = combine(zip<0>(value, value, lanes), zip<kLanes / 2>(value, value, lanes));
  return value[0];
}

MOE_INLINE float sum_lanes(Vec value) { return reduce_lanes(value, std::plus<Vec>{}); }
MOE_INLINE Vec maximum(Vec a, Vec b) { return a > b ? a : b; }

// True in the lanes below `count`.
MOE_INLINE auto first_lanes(Index count) {
  Bits lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes < uint32_t(count);
}

template <class T>
float dot(const T* a, const T* b, Index size) {
  Vec sum{};
  for_each_vector(size,
                  [&](Index i, Index count) { sum += load(a + i, count) * load(b + i, count); });
  return sum_lanes(sum);
}

// Zipping the upper half of a square with the lower, log2(kLanes) times, transposes it.
MOE_INLINE void transpose(Vec (&square)[kLanes]) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
#pragma GCC unroll 4
  for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Vec zipped[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip<0>(square[i], square[i + kLanes / 2], lanes);
      zipped[2 * i + 1] = zip<kLanes / 2>(square[i], square[i + kLanes / 2], lanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = zipped[i];
  }
}

}  // namespace moe
