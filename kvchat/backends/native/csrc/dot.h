// Integer dot products, for each variant. A lane holds one word, four codes of one output, and meets
// four codes of the activations. Weights are unsigned and activations are signed.
#pragma once

#include "simd.h"

namespace kvchat {
namespace {

typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef uint16_t ShortBits __attribute__((vector_size(4 * kLanes)));

constexpr int kQ8Offset = 128;  // what is added to a q8 weight to make it unsigned

// The same four bytes in every lane.
INLINE IntVec broadcast_word(const void* from) {
#if defined(KVCHAT_VARIANT_avx2)
  // As a float it is only a load. On Zen 3 the integer form takes a slot from the products, which costs a fifth.
  return (IntVec)_mm256_broadcast_ss((const float*)from);
#else
  return IntVec{} + read<int32_t>(from);
#endif
}

// Each byte, which is below 16, becomes that entry of the table.
INLINE IntVec look_up(const uint8_t (&table)[16], IntVec bytes) {
#if defined(KVCHAT_AVX512)
  return (IntVec)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), (__m512i)bytes);
#elif defined(KVCHAT_X86)
  return (IntVec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), (__m256i)bytes);
#elif defined(KVCHAT_VARIANT_neon)
  return (IntVec)vqtbl1q_u8(read<uint8x16_t>(table), (uint8x16_t)bytes);
#else
  uint8_t found[sizeof bytes];
  memcpy(found, &bytes, sizeof bytes);
  NO_UNROLL for (uint8_t& each : found) each = table[each];
  return read<IntVec>(found);
#endif
}

#if defined(KVCHAT_VARIANT_avx2) || defined(KVCHAT_VARIANT_avx512)

// Both multiply neighbouring elements and add the two products, in an element twice as wide.
#if defined(KVCHAT_AVX512)
INLINE ShortBits pair_bytes(IntVec a, IntVec b) { return (ShortBits)_mm512_maddubs_epi16((__m512i)a, (__m512i)b); }
INLINE IntVec pair_shorts(Shorts a, Shorts b) { return (IntVec)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
#else
INLINE ShortBits pair_bytes(IntVec a, IntVec b) { return (ShortBits)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }
INLINE IntVec pair_shorts(Shorts a, Shorts b) { return (IntVec)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
#endif

// Two instructions for a vector of products. Each output has two 16-bit sums, one for the first two
// codes of its words and one for the last two. They may wrap on the way, but formats.py and rounding.h
// keep their true values over one run within 16 bits.
struct Dot {
  static constexpr bool kWidensEachRun = true;
  static constexpr int kByteOffset = kQ8Offset;  // what q8_weights() leaves in a weight

  // What the sums start from to cancel an offset in the weights, given the totals of the codes that each will meet.
  static INLINE int32_t start(int offset, int first_total, int second_total) {
    return uint16_t(-offset * first_total) | uint32_t(-offset * second_total) << 16;
  }
  static INLINE IntVec q8_weights(IntVec stored) { return stored; }
  static INLINE IntVec add(IntVec sums, IntVec weights, IntVec x) {
    return (IntVec)((ShortBits)sums + pair_bytes(weights, x));
  }
  static INLINE IntVec widen(IntVec sums) { return pair_shorts((Shorts)sums, Shorts{} + 1); }
};

#elif defined(KVCHAT_X86)

// VNNI: one instruction, and 32-bit sums.
struct Dot {
  static constexpr bool kWidensEachRun = false;
  static constexpr int kByteOffset = kQ8Offset;

  static INLINE int32_t start(int offset, int first, int second) { return -offset * (first + second); }
  static INLINE IntVec q8_weights(IntVec stored) { return stored; }
  static INLINE IntVec add(IntVec sums, IntVec weights, IntVec x) {
#if defined(KVCHAT_AVX512)
    return (IntVec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)x);
#else
    return (IntVec)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)weights, (__m256i)x);
#endif
  }
  static INLINE IntVec widen(IntVec sums) { return sums; }
};

#else

// These multiply signed by signed, so they take the offset off the weights. Shorter codes read the same either way.
struct Dot {
  static constexpr bool kWidensEachRun = false;
  static constexpr int kByteOffset = 0;

  static INLINE int32_t start(int offset, int first, int second) { return -offset * (first + second); }
  static INLINE IntVec q8_weights(IntVec stored) { return (IntVec)((BitsVec)stored ^ 0x80808080); }
  static INLINE IntVec add(IntVec sums, IntVec weights, IntVec x) {
#if defined(KVCHAT_VARIANT_neon)
    return (IntVec)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)x);
#else
    // As 16-bit lanes, which every processor can multiply.
    const auto low = [](IntVec v) { return (Shorts)((ShortBits)v << 8) >> 8; };
    const auto high = [](IntVec v) { return (Shorts)v >> 8; };
    const IntVec pairs = (IntVec)(low(weights) * low(x) + high(weights) * high(x));
    return sums + (pairs >> 16) + ((IntVec)((BitsVec)pairs << 16) >> 16);
#endif
  }
  static INLINE IntVec widen(IntVec sums) { return sums; }
};

#endif

}  // namespace
}  // namespace kvchat
