// Rows as float8_e4m3fn, each with a scale. A code is a sign, 4 bits of exponent and 3 of fraction.
#pragma once

#include <limits>

#include "team.h"

namespace moe {

using Codes = uint8_t __attribute__((vector_size(kLanes)));

constexpr float kLargestFp8 = 448, kSmallestNormalFp8 = 0x1p-6f;
constexpr uint32_t kMagnitude = 0x7fffffff, kFp8Nan = 0x7f;
constexpr uint32_t kDroppedBits = 23 - 3, kExponentShift = (127 - 7) << 23;

// The last bit of this number is worth fp8's smallest subnormal, so adding it rounds to those.
constexpr float kSubnormalRounder = 0x1p14f;

// To the nearest, ties to even. No magnitude may round to more than kLargestFp8.
MOE_INLINE Codes encode_fp8(Vec value) {
  const Bits size = (Bits)value & kMagnitude;
  const Bits half = ((1u << (kDroppedBits - 1)) - 1) + (size >> kDroppedBits & 1);
  const Bits normal = (size - kExponentShift + half) >> kDroppedBits;
  const Bits subnormal = (Bits)((Vec)size + kSubnormalRounder) & 0xf;
  const Bits code = (Vec)size < kSmallestNormalFp8 ? subnormal : normal;
  return __builtin_convertvector(code | ((Bits)value >> 31 << 7), Codes);
}

// A code in each lane.
MOE_INLINE Bits spread(Codes codes) {
#if defined(__SSE2__) && !defined(__AVX2__) && !defined(MOE_EMULATE_AVX512)
  const __m128i bytes = _mm_cvtsi32_si128((int32_t)codes), zeros{};
  return (Bits)_mm_unpacklo_epi16(_mm_unpacklo_epi8(bytes, zeros), zeros);
#else
  return __builtin_convertvector(__builtin_convertvector(codes, Halves), Bits);
#endif
}

MOE_INLINE Vec decode_fp8(Codes codes) {
  const Bits code = spread(codes);
  const Bits size = code & 0x7f, normal = (size << kDroppedBits) + kExponentShift;
  const Bits subnormal = (Bits)((Vec)((Bits)splat(kSubnormalRounder) | size) - kSubnormalRounder);
  const Bits value = size < 8 ? subnormal : size == kFp8Nan ? Bits{} + kMagnitude : normal;
  return (Vec)(value | (code >> 7 << 31));
}

// As integers, magnitudes keep their order, and NaN is above all.
template <class T>
float largest_magnitude(const T* x, Index columns) {
  Bits largest{};
  for_each_vector(columns, [&](Index at, Index lanes) {
    const Bits size = (Bits)load(x + at, lanes) & kMagnitude;
    largest = size > largest ? size : largest;
  });
  int winner = 0;
  for (int lane = 1; lane < kLanes; ++lane)
    if (largest[lane] > largest[winner]) winner = lane;
  return ((Vec)largest)[winner];
}

template <class T>
void quantize_rows(Index threads, const T* x, Index rows, Index columns, uint8_t* codes,
                   float* scales) {
  for_each_row(threads, rows, [=](Index row) {
    const Index first = row * columns;
    const float largest = largest_magnitude(x + first, columns);
    const float scale = std::max(largest / kLargestFp8, std::numeric_limits<float>::min());
    scales[row] = scale;
    for_each_vector(columns, [=](Index at, Index lanes) {
      store_bytes(codes + first + at, encode_fp8(load(x + first + at, lanes) / scale), lanes);
    });
  });
}

template <class T>
void dequantize_rows(Index threads, const uint8_t* codes, const float* scales, Index rows,
                     Index columns, T* x) {
  for_each_row(threads, rows, [=](Index row) {
    const Index first = row * columns;
    const float scale = scales[row];
    for_each_vector(columns, [=](Index at, Index lanes) {
      const Vec values = decode_fp8(load_bytes<Codes>(codes + first + at, lanes));
      store(x + first + at, values * scale, lanes);
    });
  });
}

}  // namespace moe
