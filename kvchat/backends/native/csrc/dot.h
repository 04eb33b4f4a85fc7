// Integer dot products, for each instruction set. A lane holds four codes of one output, and meets
// four codes of the activations. Sums run over one group, from start() to finish().
#pragma once

#include "simd.h"

namespace kvchat {
namespace {

typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));

INLINE IntVec broadcast_codes(const int8_t* four) { return read<int32_t>(four) + IntVec{}; }

#if defined(__AVX2__)

// Both sum in 16 bits and widen once a group: some processors have only one integer multiplier.
typedef Shorts DotSums;
constexpr int kIntegerRows = 4;

INLINE Shorts pair_products(__m256i unsigned_, __m256i signed_) { return (Shorts)_mm256_maddubs_epi16(unsigned_, signed_); }
INLINE Vec widen(DotSums sums, short times) { return _mm256_cvtepi32_ps(_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(times))); }

struct UnsignedDot {
  static INLINE DotSums start(const CodeGroup&) { return DotSums{}; }
  static INLINE DotSums add(DotSums sums, IntVec weights, IntVec x) { return sums + pair_products((__m256i)weights, (__m256i)x); }
  static INLINE Vec finish(DotSums sums) { return widen(sums, 1); }
};

// Two 8-bit products fill 16 bits, so each pair gives up its three lowest. That is a tenth of the
// error that the codes already carry, and start() puts back its mean.
struct SignedDot {
  static INLINE DotSums start(const CodeGroup& x) { return (DotSums)(x.lost_to_shifts + IntVec{}); }
  static INLINE DotSums add(DotSums sums, IntVec weights, IntVec x) {
    return sums + (pair_products(_mm256_abs_epi8((__m256i)weights), _mm256_sign_epi8((__m256i)x, (__m256i)weights)) >> 3);
  }
  static INLINE Vec finish(DotSums sums) { return widen(sums, 8); }
};

#else

typedef IntVec DotSums;
constexpr int kIntegerRows = kAccumulators / 6;

struct SignedDot {
  static INLINE IntVec start(const CodeGroup&) { return IntVec{}; }
  static INLINE IntVec add(IntVec sums, IntVec weights, IntVec x) {
#if defined(__ARM_FEATURE_DOTPROD)
    return (IntVec)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)x);
#else
    // As 16-bit lanes, which every processor can multiply.
    typedef uint16_t ShortBits __attribute__((vector_size(4 * kLanes)));
    const auto low = [](IntVec v) { return (Shorts)((ShortBits)v << 8) >> 8; };
    const IntVec pairs = (IntVec)(low(weights) * low(x) + ((Shorts)weights >> 8) * ((Shorts)x >> 8));
    return sums + (pairs >> 16) + ((IntVec)((BitsVec)pairs << 16) >> 16);
#endif
  }
  static INLINE Vec finish(IntVec sums) { return __builtin_convertvector(sums, Vec); }
};

using UnsignedDot = SignedDot;  // 4-bit codes are small enough to be both

#endif

}  // namespace
}  // namespace kvchat
