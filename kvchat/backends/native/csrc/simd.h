// With dot.h, all that differs between instruction sets. The kernels are written once over these few functions.
//
// Kernel code stays in an anonymous namespace and uses no standard templates: the linker would be
// free to hand the AVX2 copy of a shared inline function to a processor that lacks AVX2.
#pragma once

#include <cstring>

#include "kernels.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")  // unrolled, inner loops make GCC spill sums, at half the speed

namespace kvchat {
namespace {

#if defined(__AVX2__)
constexpr int kLanes = 8, kAccumulators = 12;
#define KEEP_IN_REGISTER(v) asm("" : "+x"(v))
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr int kLanes = 4, kAccumulators = 24;
#define KEEP_IN_REGISTER(v)
#else
constexpr int kLanes = 4, kAccumulators = 12;
#define KEEP_IN_REGISTER(v)
#endif
constexpr int kVecsPerPanel = kPanel / kLanes;

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t IntVec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t BitsVec __attribute__((vector_size(4 * kLanes)));
typedef uint16_t HalfVec __attribute__((vector_size(2 * kLanes)));

struct F16 { uint16_t bits; };
struct BF16 { uint16_t bits; };

template <class T>
INLINE T read(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

INLINE int smaller(int a, int b) { return a < b ? a : b; }
INLINE Vec load(const float* from) { return read<Vec>(from); }
INLINE void store(float* to, Vec v) { memcpy(to, &v, sizeof v); }
INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec select(IntVec where, Vec yes, Vec no) { return (Vec)((where & (IntVec)yes) | (~where & (IntVec)no)); }

INLINE void narrow(float x, float* to) { *to = x; }

INLINE void narrow(float x, int8_t* to) {
  const float shifted = x + 0x1.8p23f;  // leaves the nearest integer in the low bits
  *to = int8_t(read<uint32_t>(&shifted));
}

INLINE void narrow(float x, BF16* to) {
  const uint32_t bits = read<uint32_t>(&x);
  to->bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

#if defined(__AVX2__)

INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Vec larger(Vec a, Vec b) { return _mm256_max_ps(a, b); }
INLINE Vec load(const F16* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
INLINE void narrow(float x, F16* to) { to->bits = _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }

INLINE Vec load(const int8_t* from) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from))); }
INLINE Vec load(const uint8_t* from) { return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from))); }

// One shuffle, where widening and shifting would be two instructions.
INLINE Vec load(const BF16* from) {
  const __m256i spread = _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7,  //
                                          -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
  return (Vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(from)), spread);
}

#else

INLINE Vec load(const BF16* from) { return (Vec)(__builtin_convertvector(read<HalfVec>(from), BitsVec) << 16); }
INLINE Vec load(const int8_t* from) { return __builtin_convertvector((IntVec{from[0], from[1], from[2], from[3]}), Vec); }
INLINE Vec load(const uint8_t* from) { return __builtin_convertvector((IntVec{from[0], from[1], from[2], from[3]}), Vec); }

#if defined(__ARM_FEATURE_DOTPROD)

INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
INLINE Vec larger(Vec a, Vec b) { return vmaxnmq_f32(a, b); }
INLINE Vec load(const F16* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }

INLINE void narrow(float x, F16* to) {
  const __fp16 half = x;
  to->bits = read<uint16_t>(&half);
}

#else

INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
INLINE Vec larger(Vec a, Vec b) { return select(a > b, a, b); }

INLINE Vec load(const F16* from) {
  const BitsVec half = __builtin_convertvector(read<HalfVec>(from), BitsVec);
  const BitsVec magnitude = half & 0x7fff, exponent = half & 0x7c00;
  const Vec subnormal = __builtin_convertvector((IntVec)magnitude, Vec) * 0x1p-24f;
  const BitsVec normal = ((magnitude << 13) + (112 << 23)) | ((BitsVec)(exponent == 0x7c00) & 0x7f800000);
  return (Vec)((BitsVec)select(exponent == 0, subnormal, (Vec)normal) | (half & 0x8000) << 16);
}

INLINE void narrow(float x, F16* to) {
  const uint32_t bits = read<uint32_t>(&x), magnitude = bits & 0x7fffffff;
  const float size = __builtin_fabsf(x);
  const uint32_t half = x != x            ? 0x7e00
                        : size >= 65520.f ? 0x7c00
                        : size < 0x1p-14f ? uint32_t(__builtin_rintf(size * 0x1p24f))
                                          : (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  to->bits = half | (bits >> 16 & 0x8000);
}

#endif
#endif

INLINE float sum(Vec v) {
  float total = 0;
  UNROLL for (int lane = 0; lane < kLanes; lane++) total += v[lane];
  return total;
}

INLINE float largest(Vec v) {
  float top = v[0];
  UNROLL for (int lane = 1; lane < kLanes; lane++) top = v[lane] > top ? v[lane] : top;
  return top;
}

// Lane i is set where bit i is.
INLINE IntVec lanes_of(unsigned bits) {
  BitsVec bit = {};
  UNROLL for (int lane = 0; lane < kLanes; lane++) bit[lane] = 1u << lane;
  return (bit & bits) != 0;
}

// e^x for x <= 0, as 2^n * e^r with |r| <= ln(2) / 2. NaN stays NaN.
INLINE Vec exp_negative(Vec x) {
  const Vec round = splat(0x1.8p23f);  // adding this leaves the nearest integer in the low bits
  const Vec shifted = fma(x, splat(1.44269504f), round), n = shifted - round;
  const Vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
  const float taylor[] = {1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1.f, 1.f};
  Vec series = splat(1 / 720.f);
  UNROLL for (float term : taylor) series = fma(series, r, splat(term));
  // The cut-off keeps later products clear of subnormal numbers, which are slow.
  return select(x < -64.f, Vec{}, series * (Vec)(((BitsVec)shifted + 127) << 23));
}

INLINE Vec silu(Vec x) {
  const IntVec negative = x < 0.f;
  const Vec e = exp_negative(select(negative, x, -x));
  return select(negative, x * e, x) / (1.f + e);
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
