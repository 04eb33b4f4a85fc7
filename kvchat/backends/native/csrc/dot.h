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

  // What the sums of a q8 product start from, given the totals of the codes that each will meet.
  static INLINE int32_t start(int first_total, int second_total) {
    return uint16_t(-kQ8Offset * first_total) | uint32_t(-kQ8Offset * second_total) << 16;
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

  static INLINE int32_t start(int first_total, int second_total) { return -kQ8Offset * (first_total + second_total); }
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

// These multiply signed by signed, so they take the offset off the weights. 4-bit codes are both.
struct Dot {
  static constexpr bool kWidensEachRun = false;

  static INLINE int32_t start(int, int) { return 0; }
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
