// Reads quantised weights, as quantized.py lays them out, a chunk of a line at a time.
//
// A decoder has these members:
//
//   Words, kVectors         a chunk is kVectors vectors of such words,
//   kCodes, kBits           and holds so many codes of so many bits
//   kUnit                   what a chunk's values must be multiplied by, besides its scales
//   read(line, k, count)    the chunk from code k on, of which `count` or more codes are left
//   arrange(values)         puts kCodes values, in place, into the order and the words of a chunk
//   restore(values)         the reverse, for a chunk of Singles
#pragma once

#include "../fp8.h"
#include "levels.h"
#include "words.h"

namespace moe {

// How a stack's codes become weights. library.py has the same fields.
struct Coding {
  enum Kind : Index { kTable, kInt8, kFp8 } kind;
  Index block;  // A power of two. With a table it is kTableBlock.
  const void* scales;
  const float* levels;
};

constexpr Index kTableBlock = 32;

struct CodedLine {
  const uint8_t* codes;
  const void* scales;
};

// One matrix, or a stack of them as one.
struct CodedLines {
  Coding coding;
  const uint8_t* codes;
  Index code_bytes, scale_bytes;  // Of a line.

  CodedLines(Coding coding, const void* codes, Index depth)
      : coding(coding),
        codes(static_cast<const uint8_t*>(codes)),
        code_bytes(4 * divide_up(depth, coding.kind == Coding::kTable ? 8 : 4)),
        scale_bytes(divide_up(depth, coding.block) * (coding.kind == Coding::kTable ? 2 : 4)) {}

  CodedLine operator[](Index line) const {
    return {codes + line * code_bytes,
            static_cast<const char*>(coding.scales) + line * scale_bytes};
  }
  CodedLines from(Index line) const {
    CodedLines rest = *this;
    rest.codes = (*this)[line].codes, rest.coding.scales = (*this)[line].scales;
    return rest;
  }
};

// Each lane lies within one block.
template <int Vectors>
struct Chunk {
  Vec words[Vectors], scales;
};

// Codes of 8 bits, in their own order. A chunk must lie within one block.
template <Coding::Kind Kind, int Vectors>
class ByteDecoder {
 public:
  using Words = Singles;
  static constexpr int kVectors = Vectors, kCodes = kVectors * kLanes, kBits = 8;
#ifdef __AVX2__
  static constexpr float kUnit = Kind == Coding::kFp8 ? 256 : 1;
#else
  static constexpr float kUnit = 1;
#endif

  explicit ByteDecoder(const Coding& coding) : block_shift_(__builtin_ctzll(coding.block)) {}

  MOE_INLINE Chunk<kVectors> read(CodedLine line, Index k, Index count) const {
    Chunk<kVectors> chunk{{}, splat(static_cast<const float*>(line.scales)[k >> block_shift_])};
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; i += 2)
      if (i * kLanes < count)
        decode(line.codes + k + i * kLanes, count - i * kLanes, chunk.words[i], chunk.words[i + 1]);
    return chunk;
  }

  static void arrange(Vec (&)[kVectors]) {}
  static void restore(Vec (&)[kVectors]) {}

 private:
  static MOE_INLINE void decode(const uint8_t* codes, Index count, Vec& first, Vec& second) {
#ifdef __AVX2__
    if (Kind == Coding::kFp8) {
      // Moved to the bits of an fp16 value, a code is worth 1/256 as much, subnormals included.
      const Halves bytes = load_bytes<Halves>(codes, count);
#ifdef __AVX512F__
      const auto halves = (__m512i)((Shorts)_mm512_cvtepi8_epi16((__m256i)bytes) << 7 & 0xbf80);
      first = _mm512_cvtph_ps(_mm512_castsi512_si256(halves));
      second = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1));
#else
      const auto halves = (__m256i)((Shorts)_mm256_cvtepi8_epi16((__m128i)bytes) << 7 & 0xbf80);
      first = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
      second = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
#endif
      return;
    }
#endif
    first = decode(load_bytes<Codes>(codes, count));
    if (count > kLanes) second = decode(load_bytes<Codes>(codes + kLanes, count - kLanes));
  }

  static MOE_INLINE Vec decode(Codes codes) {
    if (Kind == Coding::kFp8) return decode_fp8(codes);
#if defined(__AVX512F__)
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32((__m128i)codes));
#elif defined(__AVX2__)
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)codes)));
#else
    using Integers = int32_t __attribute__((vector_size(4 * kLanes)));
    return __builtin_convertvector((Integers)(spread(codes) << 24) >> 24, Vec);
#endif
  }

  int block_shift_;
};

// Codes of 4 bits. A lane loads eight of them, and vector i gets the level of each lane's code i.
// In pairs, it gets those of the codes i and i + 4. Only the tokens have to be put in that order.
template <class W>
class TableDecoder {
 public:
  using Words = W;
  static constexpr int kVectors = 8 / Words::kPerWord, kCodes = 8 * kLanes, kBits = 4;
  static constexpr float kUnit = 1;

  explicit TableDecoder(const Coding& coding) : table_(coding.levels) {}

  MOE_INLINE Chunk<kVectors> read(CodedLine line, Index k, Index count) const {
    Chunk<kVectors> chunk;
    table_.look_up(load_bytes<Bits>(line.codes + k / 2, divide_up(count, 2)), chunk.words);
    const auto* scales = static_cast<const BFloat16*>(line.scales) + k / kTableBlock;
    chunk.scales = in_four_lanes_each(scales, divide_up(count, kTableBlock), EachLane{});
    return chunk;
  }

  static MOE_INLINE void arrange(Vec (&values)[8]) {
    deinterleave(values);
    if (Words::kPerWord == 2)
      for (int i = 0; i < 4; ++i) values[i] = (Vec)((Bits)values[i] >> 16 | (Bits)values[i + 4]);
  }

  static MOE_INLINE void restore(Vec (&values)[8]) { interleave(values); }

 private:
  template <int... Lane>
  static MOE_INLINE Vec in_four_lanes_each(const BFloat16* scales, Index count,
                                           std::integer_sequence<int, Lane...>) {
    constexpr Index kBlocks = kCodes / kTableBlock;
    uint64_t bits = 0;
    if (count >= kBlocks)
      std::memcpy(&bits, scales, 2 * kBlocks);
    else
      for (Index i = 0; i < count; ++i) bits |= uint64_t{scales[i].bits} << 16 * i;
#ifdef __AVX2__
    using Longs = uint64_t __attribute__((vector_size(4 * kLanes)));
    constexpr Bits kPlaces{(0x01008080u + Lane / 4 * 0x02020000u)...};
    return (Vec)pick_bytes((Bytes)(Longs{} + bits), (Bytes)kPlaces);
#else
    return (Vec)Bits{uint32_t(bits >> Lane / 4 * 16 << 16)...};
#endif
  }

  LevelTable table_;
};

// Calls work(decoder). With a table, its words are `Words`; with bytes, it has `ByteVectors`.
template <class Words, int ByteVectors, class Work>
MOE_INLINE void with_decoder(const Coding& coding, Work work) {
  if (coding.kind == Coding::kTable) return work(TableDecoder<Words>(coding));
  if (coding.kind == Coding::kInt8) return work(ByteDecoder<Coding::kInt8, ByteVectors>(coding));
  work(ByteDecoder<Coding::kFp8, ByteVectors>(coding));
}

}  // namespace moe
