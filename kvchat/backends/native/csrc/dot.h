// Integer dot products, for each variant. A lane holds one word, four codes of one output, and meets
// four codes of the activations. Weights are unsigned and activations are signed.
#pragma once

#include "tile.h"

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

// Adds up the values that go into the same 16-bit sum of a Dot. Lanes 0 and 2 hold the two results.
INLINE Vec add_by_sum(Vec v) {
  for_each_distance<4>([&](int distance) { v += swap_lanes(v, distance); });
  return v + swap_lanes(v, 1);
}

// Each byte, which is below 16, becomes that entry of the table.
INLINE IntVec look_up(const uint8_t* table, IntVec bytes) {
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

// Each half of a word, which is below Size, becomes that entry of the table.
template <int Size>
INLINE BitsVec look_up_halves(const uint16_t* table, BitsVec halves) {
#if defined(KVCHAT_AVX512)
  if constexpr (Size == 64) {
    return (BitsVec)_mm512_permutex2var_epi16(read<__m512i>(table), (__m512i)halves, read<__m512i>(table + 32));
  } else {
    const auto is_high = _mm512_test_epi16_mask((__m512i)halves, _mm512_set1_epi16(Size / 2));
    const auto from = [&](int first) { return (__m512i)look_up_halves<Size / 2>(table + first, halves); };
    return (BitsVec)_mm512_mask_blend_epi16(is_high, from(0), from(Size / 2));
  }
#elif defined(KVCHAT_X86)
  // Each reads two bytes past its entry, so a table has one to spare.
  const auto gather = [&](BitsVec at) { return (BitsVec)_mm256_i32gather_epi32((const int*)table, (__m256i)at, 2); };
  return (gather(halves & 0xffff) & 0xffff) | gather(halves >> 16) << 16;
#else
  UNROLL for (int lane = 0; lane < kLanes; lane++)
    halves[lane] = table[halves[lane] & 0xffff] | uint32_t(table[halves[lane] >> 16]) << 16;
  return halves;
#endif
}

#if defined(KVCHAT_X86)

// Both multiply neighbouring elements and add the two products, in an element twice as wide.
#if defined(KVCHAT_AVX512)
INLINE ShortBits pair_bytes(IntVec a, IntVec b) { return (ShortBits)_mm512_maddubs_epi16((__m512i)a, (__m512i)b); }
INLINE IntVec pair_shorts(Shorts a, Shorts b) { return (IntVec)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
#else
INLINE ShortBits pair_bytes(IntVec a, IntVec b) { return (ShortBits)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }
INLINE IntVec pair_shorts(Shorts a, Shorts b) { return (IntVec)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
#endif

#endif

#if defined(KVCHAT_VARIANT_avx2) || defined(KVCHAT_VARIANT_avx512)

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

// Adds up whole multiples of a Dot's sums. Where those must be widened, the same instruction multiplies them.
struct Multiples {
#if defined(KVCHAT_VARIANT_avx2) || defined(KVCHAT_VARIANT_avx512)
  static INLINE IntVec factor(Vec whole) { return (IntVec)(((BitsVec)(whole + kRounder) & 0xffff) * 0x10001); }
  static INLINE IntVec add(IntVec to, IntVec sums, IntVec by) { return to + pair_shorts((Shorts)sums, (Shorts)by); }
  static INLINE Vec total(IntVec added) { return to_floats(added); }
#else
  static INLINE IntVec factor(Vec whole) { return (IntVec)whole; }
  static INLINE IntVec add(IntVec to, IntVec sums, IntVec by) { return (IntVec)fma(to_floats(sums), (Vec)by, (Vec)to); }
  static INLINE Vec total(IntVec added) { return (Vec)added; }
#endif
};

// Dot with 16 bits: a word holds two signed codes, and sums have 32 bits.
struct PairDot {
  static INLINE IntVec add(IntVec sums, IntVec right, IntVec left) {
#if defined(KVCHAT_VARIANT_avx512_vnni)
    return (IntVec)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)right, (__m512i)left);
#elif defined(KVCHAT_VARIANT_avx_vnni)
    return (IntVec)_mm256_dpwssd_avx_epi32((__m256i)sums, (__m256i)right, (__m256i)left);
#elif defined(KVCHAT_X86)
    return sums + pair_shorts((Shorts)right, (Shorts)left);
#elif defined(KVCHAT_VARIANT_neon)
    const int16x8_t both = (int16x8_t)right;
    const int16x4_t two = vget_low_s16((int16x8_t)left);
    const int32x4_t with_first = vmlal_lane_s16((int32x4_t)sums, vget_low_s16(both), two, 0);
    return (IntVec)vmlal_lane_s16(with_first, vget_high_s16(both), two, 1);
#elif defined(__SSE2__)
    return sums + (IntVec)_mm_madd_epi16((__m128i)right, (__m128i)left);
#else
    const auto low = [](IntVec v) { return (IntVec)((BitsVec)v << 16) >> 16; };
    return sums + low(right) * low(left) + (right >> 16) * (left >> 16);
#endif
  }

  // Words of the codes in the low bits of these floats.
  static INLINE IntVec pair(Vec even, Vec odd) { return arranged(((BitsVec)even & 0xffff) | (BitsVec)odd << 16); }

  // Words of pairs of bytes.
  static INLINE IntVec load(const void* pairs) {
#if defined(KVCHAT_AVX512)
    return (IntVec)_mm512_cvtepi8_epi16(read<__m256i>(pairs));
#elif defined(KVCHAT_X86)
    return (IntVec)_mm256_cvtepi8_epi16(read<__m128i>(pairs));
#else
    typedef int8_t Bytes __attribute__((vector_size(2 * kLanes)));
    return arranged((BitsVec)__builtin_convertvector(read<Bytes>(pairs), Shorts));
#endif
  }

  // NEON wants the first codes of all words, and then the second.
  static INLINE IntVec arranged(BitsVec words) {
#if defined(KVCHAT_VARIANT_neon)
    const uint8_t order[] = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    return (IntVec)vqtbl1q_u8((uint8x16_t)words, read<uint8x16_t>(order));
#else
    return (IntVec)words;
#endif
  }
};

// How far it pays to round floats. NEON multiplies 16-bit integers no faster than floats, and often at half the rate.
#if defined(KVCHAT_X86)
constexpr Rounding kUsefulRounding = Rounding::bytes;
#elif defined(__SSE2__)
constexpr Rounding kUsefulRounding = Rounding::shorts;
#else
constexpr Rounding kUsefulRounding = Rounding::none;
#endif

// The integer inner loop: multiplies a word of each column, right(v), by a word of each row. The rows lie `stride`
// bytes apart. The columns stay in registers, unless there are only one or two rows.
template <class AnyDot, int Height, int Vecs, class Right>
INLINE void add_word(IntVec (&sums)[Height][Vecs], Right right, const void* left, size_t stride) {
  const auto word_of = [&](int row) { return broadcast_word((const char*)left + row * stride); };
  KEEP_LOADS_HERE();
  if constexpr (Height >= Vecs || Height > 2) {
    IntVec held[Vecs];
    UNROLL for (int v = 0; v < Vecs; v++) held[v] = in_register(right(v));
    UNROLL for (int row = 0; row < Height; row++) {
      const IntVec word = word_of(row);
      UNROLL for (int v = 0; v < Vecs; v++) sums[row][v] = AnyDot::add(sums[row][v], held[v], word);
      UNROLL for (int v = 0; v < Vecs; v++) sums[row][v] = in_register(sums[row][v]);
    }
  } else {
    IntVec held[Height];
    UNROLL for (int row = 0; row < Height; row++) held[row] = word_of(row);
    UNROLL for (int v = 0; v < Vecs; v++) {
      const IntVec column = right(v);
      UNROLL for (int row = 0; row < Height; row++)
        sums[row][v] = in_register(AnyDot::add(sums[row][v], column, held[row]));
    }
  }
}

// Calls add_run(sums, run) for each run, and then finish(row, v, the sum over all runs).
template <int Height, int Vecs, bool Widens, class AddRun, class Finish>
INLINE void sum_runs(int runs, AddRun add_run, Finish finish) {
  IntVec sums[Height][Vecs];
  IntVec widened[Height][Vecs];
  for_each_sum<Height, Vecs>([&](int row, int v) { sums[row][v] = widened[row][v] = IntVec{}; });
  if (Widens) KEEP_IN_MEMORY(widened);
  for (int run = 0;;) {
    add_run(sums, run);
    if (++run == runs) break;
    if (!Widens) continue;
    for_each_sum<Height, Vecs>([&](int row, int v) {
      widened[row][v] += Dot::widen(sums[row][v]);
      sums[row][v] = IntVec{};
    });
  }
  for_each_sum<Height, Vecs>([&](int row, int v) {
    finish(row, v, to_floats(Widens ? widened[row][v] + Dot::widen(sums[row][v]) : sums[row][v]));
  });
}

}  // namespace
}  // namespace kvchat
