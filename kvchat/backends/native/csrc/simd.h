// Vector arithmetic that is the same in every variant.
#pragma once

#include "isa.h"

namespace kvchat {
namespace {

constexpr int kVecsPerPanel = kPanel / kLanes;
constexpr float kRounder = 0x1.8p23f;  // adding this to a float leaves the nearest integer in its low bits

INLINE int smaller(int a, int b) { return a < b ? a : b; }
INLINE float larger(float a, float b) { return a > b ? a : b; }
INLINE Vec load(const float* from) { return read<Vec>(from); }
INLINE Vec load(const uint8_t* from) { return to_floats(load_bytes(from)); }
INLINE void store(float* to, Vec v) { memcpy(to, &v, sizeof v); }
INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec magnitude(Vec v) { return (Vec)((IntVec)v & 0x7fffffff); }

// Calls body(first, count) for each vector of a row. Only the last may have fewer than kLanes.
template <class Body>
INLINE void for_each_vector(int width, Body body) {
  int first = 0;
  for (; first + kLanes <= width; first += kLanes) body(first, kLanes);
  if (first < width) body(first, width - first);
}

INLINE Vec load_first(const float* from, int count) {
  Vec v = {};
  memcpy(&v, from, count * sizeof(float));
  return v;
}

INLINE void store_first(float* to, Vec v, int count) { memcpy(to, &v, count * sizeof(float)); }

INLINE Vec power_of_two_below(Vec v) { return (Vec)((IntVec)v & 0x7f800000); }

INLINE Vec square_root(Vec v) {
  UNROLL for (int lane = 0; lane < kLanes; lane++) v[lane] = __builtin_sqrtf(v[lane]);
  return v;
}

INLINE void narrow(float x, float* to) { *to = x; }

INLINE void narrow(float x, int8_t* to) {
  const float shifted = x + kRounder;
  *to = int8_t(read<uint32_t>(&shifted));
}

INLINE void narrow(float x, BF16* to) {
  const uint32_t bits = read<uint32_t>(&x);
  to->bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE IntVec lane_numbers() {
  static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<IntVec>(numbers);
}

// Lane i takes the value of lane i ^ distance.
INLINE Vec swap_lanes(Vec v, int distance) {
#if defined(__clang__)
  Vec swapped = {};
  UNROLL for (int lane = 0; lane < kLanes; lane++) swapped[lane] = v[lane ^ distance];
  return swapped;
#else
  return __builtin_shuffle(v, lane_numbers() ^ distance);
#endif
}

// Calls step(distance) for each power of two from First that is less than kLanes.
template <int First = 1, class Step>
INLINE void for_each_distance(Step step) {
  if constexpr (First < kLanes) {
    step(First);
    for_each_distance<2 * First>(step);
  }
}

INLINE float sum(Vec v) {
  for_each_distance([&](int distance) { v += swap_lanes(v, distance); });
  return v[0];
}

INLINE float largest(Vec v) {
  for_each_distance([&](int distance) { v = larger(v, swap_lanes(v, distance)); });
  return v[0];
}

// The Hadamard transform of one vector, not normalised.
INLINE Vec mix_lanes(Vec v) {
  for_each_distance([&](int distance) {
    const Vec signs = select((lane_numbers() & distance) == 0, splat(1), splat(-1));
    v = fma(v, signs, swap_lanes(v, distance));
  });
  return v;
}

// Lane i is set where bit i is.
INLINE IntVec lanes_of(unsigned bits) { return ((1 << lane_numbers()) & int(bits)) != 0; }

// 2^x for x <= 0, as 2^n * 2^r with |r| <= 1 / 2. The polynomial is off by less than 1e-7. NaN stays NaN.
INLINE Vec exp2_negative(Vec x) {
  constexpr float kBiased = kRounder + 127;  // leaves a float's exponent in the low bits
  const Vec shifted = x + kBiased;
  const Vec r = x - (shifted - kBiased);
  const float terms[] = {0.00967151281f, 0.0555073374f, 0.240222421f, 0.693146978f, 1};
  Vec series = splat(0.00132647272f);
  UNROLL for (float term : terms) series = fma(series, r, splat(term));
  // The cut-off keeps later products clear of subnormal numbers, which are slow.
  return select(x < -92.f, Vec{}, series * (Vec)((BitsVec)shifted << 23));
}

INLINE Vec exp_negative(Vec x) { return exp2_negative(x * kLog2E); }

INLINE Vec times_sigmoid(Vec x, Vec u) {
  const IntVec negative = u < 0.f;
  const Vec e = exp_negative(select(negative, u, -u));
  return select(negative, x * e, x) / (1.f + e);
}

INLINE Vec silu(Vec x) { return times_sigmoid(x, x); }

// (1 + tanh(u)) / 2 = sigmoid(2u), and the constant is 2 * sqrt(2 / pi).
INLINE Vec gelu(Vec x) { return times_sigmoid(x, 1.59576912f * x * fma(x * x, splat(0.044715f), splat(1))); }

// The two factors of the activation "clamped" in config.py. NaN stays NaN.
INLINE Vec at_most(Vec x, float limit) { return select(x > limit, splat(limit), x); }
INLINE Vec clamped_gate(Vec x) { return times_sigmoid(at_most(x, 7), at_most(x, 7) * 1.702f); }
INLINE Vec clamped_up(Vec x) { return 1.f - at_most(-at_most(x, 7), 7); }

// Rounds x * factor to integers. `count` is a multiple of kPanel. Returns the sums of each lane's codes.
template <class Code>
INLINE Vec write_codes(const float* x, int count, float factor, Code* codes) {
  Vec totals = {};
  for (int first = 0; first < count; first += kPanel)
    UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
      const Vec shifted = fma(load(x + first + lane), splat(factor), splat(kRounder));
      store_codes(codes + first + lane, (IntVec)((BitsVec)shifted - (BitsVec)splat(kRounder)));
      totals += shifted - kRounder;
    }
  return totals;
}

// Calls body with a null pointer to the format's element type, if it is a float.
template <class Body>
INLINE void with_element(Format format, Body body) {
  if (format == Format::f32) body((float*)nullptr);
  if (format == Format::f16) body((F16*)nullptr);
  if (format == Format::bf16) body((BF16*)nullptr);
}

}  // namespace
}  // namespace kvchat
