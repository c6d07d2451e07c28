// Vectors as wide as the compiler's flags allow. Each operation has a form for any processor.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

#define MOE_INLINE inline __attribute__((always_inline))
#define MOE_INLINE_LAMBDA __attribute__((always_inline))
#define MOE_OUTLINE __attribute__((noinline))

namespace moe {

using Index = int64_t;

// A panel of a product is kPanelVectors vectors wide: one for each eight registers.
#if defined(__AVX512F__) || defined(MOE_EMULATE_AVX512)
constexpr int kLanes = 16, kPanelVectors = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kPanelVectors = 2;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kPanelVectors = 4;
#else
constexpr int kLanes = 4, kPanelVectors = 2;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

MOE_INLINE Vec splat(float value) { return value - Vec{}; }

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

// fp16 has 5 bits of exponent and 10 of fraction. Not every processor or compiler converts it.
constexpr uint32_t kFloat16Infinity = 0x7c00, kFloat16ExponentShift = (127 - 15) << 23;

MOE_INLINE Vec from_float16(Halves halves) {
  const Bits bits = widen(halves), size = bits & 0x7fff;
  const Bits subnormal = (Bits)((Vec)((Bits)splat(0.5f) | size) - 0.5f);  // Its last bit is 2⁻²⁴.
  const Bits normal = (size << 13) + kFloat16ExponentShift;
  const Bits value = size < 0x400              ? subnormal
                     : size < kFloat16Infinity ? normal
                                               : normal | 0x7f800000;
  return (Vec)(value | (bits >> 15 << 31));
}

// To the nearest, ties to even.
MOE_INLINE Halves round_to_float16(Vec value) {
  const Bits size = (Bits)value & 0x7fffffff;
  const Bits subnormal = (Bits)((Vec)size + 0.5f) & 0x7ff;
  const Bits normal = (size - kFloat16ExponentShift + 0xfff + (size >> 13 & 1)) >> 13;
  const Bits special = Bits{} + kFloat16Infinity + (value == value ? Bits{} : Bits{} + 0x200);
  const Bits code = (Vec)size < 0x1p-14f ? subnormal : (Vec)size < 0x1p16f ? normal : special;
  return __builtin_convertvector(code | ((Bits)value >> 31 << 15), Halves);
}

// Bit i is set if lane i is at least 0, as -0 is and NaN is not.
MOE_INLINE uint32_t lanes_at_least_zero(Vec value) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(value, Vec{}, _CMP_GE_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((Vec)(value >= 0));
#else
  const Bits set = (Bits)(value >= 0);
  uint32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= set[lane] & 1u << lane;
  return bits;
#endif
}

// Loads and stores touch min(count, kLanes) elements, and convert to and from fp32.
MOE_INLINE Vec load(const float* from, Index count = kLanes) {
  return load_bytes<Vec>(from, 4 * count);
}
MOE_INLINE Vec load(const BFloat16* from, Index count = kLanes) {
  return (Vec)(widen(load_bytes<Halves>(from, 2 * count)) << 16);
}
MOE_INLINE Vec load(const Float16* from, Index count = kLanes) {
  return from_float16(load_bytes<Halves>(from, 2 * count));
}
MOE_INLINE void store(Float16* to, Vec value, Index count = kLanes) {
  store_bytes(to, round_to_float16(value), 2 * count);
}
MOE_INLINE void store(float* to, Vec value, Index count = kLanes) {
  store_bytes(to, value, 4 * count);
}
MOE_INLINE void store(BFloat16* to, Vec value, Index count = kLanes) {
  store_bytes(to, round_to_bfloat16(value), 2 * count);
}

// Stores a whole, aligned vector past the caches, where the processor can.
template <class T>
MOE_INLINE void store_uncached(T* to, Vec value) {
#ifdef __AVX512F__
  if constexpr (std::is_same_v<T, float>)
    _mm512_stream_ps(to, value);
  else
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to), (__m256i)round_to_bfloat16(value));
#else
  store(to, value);
#endif
}

MOE_INLINE void finish_uncached_stores() {
#ifdef __AVX512F__
  _mm_sfence();
#endif
}

// Calls work(column, count) for each vector of a row. All counts but the last are a constant,
// which takes the tests out of the loads and stores.
template <class Work>
MOE_INLINE void for_each_vector(Index columns, Work work) {
  Index column = 0;
  for (; column + kLanes <= columns; column += kLanes) work(column, kLanes);
  if (column < columns) work(column, columns - column);
}

// The given lanes of a and b, laid end to end.
template <int... Lane>
MOE_INLINE Vec shuffle(Vec a, Vec b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Lane...);
#else
  return __builtin_shuffle(a, b, Bits{Lane...});
#endif
}

using EachLane = std::make_integer_sequence<int, kLanes>;

// a[First], b[First], a[First + 1], b[First + 1], ...
template <int First, int... Lane>
MOE_INLINE Vec zip(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
  return shuffle<(First + Lane / 2 + Lane % 2 * kLanes)...>(a, b);
}

// Every second lane of a and then of b, from lane First on.
template <int First, int... Lane>
MOE_INLINE Vec unzip(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
  return shuffle<(First + 2 * Lane)...>(a, b);
}

template <class Combine>
MOE_INLINE float reduce_lanes(Vec value, Combine combine) {
  for (int round = 0; round < __builtin_ctz(kLanes); ++round)
    value = combine(zip<0>(value, value, EachLane{}), zip<kLanes / 2>(value, value, EachLane{}));
  return value[0];
}

MOE_INLINE float sum_lanes(Vec value) { return reduce_lanes(value, std::plus<Vec>{}); }

// Lane i is the sum of the lanes of values[i].
MOE_INLINE Vec sum_lanes_of_four(const Vec (&values)[4]) {
  const auto fold = [](Vec a, Vec b) MOE_INLINE_LAMBDA {
    return unzip<0>(a, b, EachLane{}) + unzip<1>(a, b, EachLane{});
  };
  Vec sums = fold(fold(values[0], values[1]), fold(values[2], values[3]));
  for (int left = kLanes / 4; left > 1; left /= 2) sums = fold(sums, sums);
  return sums;
}

MOE_INLINE Vec maximum(Vec a, Vec b) { return a > b ? a : b; }

// True in the lanes below `count`.
MOE_INLINE auto first_lanes(Index count) {
  Bits lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes < uint32_t(count);
}

template <class A, class B>
float dot(const A* a, const B* b, Index size) {
  Vec sum{};
  for_each_vector(size,
                  [&](Index i, Index count) { sum += load(a + i, count) * load(b + i, count); });
  return sum_lanes(sum);
}

// Lane 0 of each vector, then lane 1 of each, and so on: it zips the upper half with the lower,
// log2(Count) times.
template <int Count>
MOE_INLINE void interleave(Vec (&vectors)[Count]) {
#pragma GCC unroll 4
  for (int round = 0; round < __builtin_ctz(Count); ++round) {
    Vec zipped[Count];
#pragma GCC unroll 8
    for (int i = 0; i < Count / 2; ++i) {
      zipped[2 * i] = zip<0>(vectors[i], vectors[i + Count / 2], EachLane{});
      zipped[2 * i + 1] = zip<kLanes / 2>(vectors[i], vectors[i + Count / 2], EachLane{});
    }
#pragma GCC unroll 16
    for (int i = 0; i < Count; ++i) vectors[i] = zipped[i];
  }
}

// The reverse.
template <int Count>
MOE_INLINE void deinterleave(Vec (&vectors)[Count]) {
  for (int round = 0; round < __builtin_ctz(Count); ++round) {
    Vec unzipped[Count];
    for (int i = 0; i < Count / 2; ++i) {
      unzipped[i] = unzip<0>(vectors[2 * i], vectors[2 * i + 1], EachLane{});
      unzipped[i + Count / 2] = unzip<1>(vectors[2 * i], vectors[2 * i + 1], EachLane{});
    }
    std::copy_n(unzipped, Count, vectors);
  }
}

MOE_INLINE void transpose(Vec (&square)[kLanes]) { interleave(square); }

}  // namespace moe
