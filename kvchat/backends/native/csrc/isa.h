// The vector type of each variant, and the few float operations that need its own instructions.
// With dot.h, this is all that differs between variants. The build defines KVCHAT_VARIANT_<name>.
//
// Kernel code stays in an anonymous namespace and uses no standard templates: the linker would be
// free to hand the AVX2 copy of a shared inline function to a processor that lacks AVX2.
#pragma once

#include <cstring>

#include "kernels.h"

#if defined(KVCHAT_VARIANT_avx512) || defined(KVCHAT_VARIANT_avx512_vnni)
#define KVCHAT_AVX512
#endif

#if defined(KVCHAT_VARIANT_avx2) || defined(KVCHAT_VARIANT_avx_vnni) || defined(KVCHAT_AVX512)
#define KVCHAT_X86
#if !defined(__clang__)  // GCC 12 warns about its own AVX-512 header
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#elif defined(KVCHAT_VARIANT_neon)
#include <arm_neon.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
// Flattened, because a lambda that is inlined late keeps its captures in memory.
#define NO_INLINE __attribute__((noinline, flatten))
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")

#define KEEP_IN_MEMORY(array) asm volatile("" : : "r"(array) : "memory")
#define KEEP_LOADS_HERE() asm volatile("" ::: "memory")

namespace kvchat {
namespace {

// kAccumulators is how many vectors of sums fit in the registers beside a product's operands.
#if defined(KVCHAT_AVX512)
constexpr int kLanes = 16;
constexpr int kAccumulators = 24;
#elif defined(KVCHAT_X86)
constexpr int kLanes = 8;
constexpr int kAccumulators = 12;
#elif defined(KVCHAT_VARIANT_neon)
constexpr int kLanes = 4;
constexpr int kAccumulators = 24;
#else
constexpr int kLanes = 4;
constexpr int kAccumulators = 12;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t IntVec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t BitsVec __attribute__((vector_size(4 * kLanes)));
typedef uint16_t HalfVec __attribute__((vector_size(2 * kLanes)));
typedef uint8_t ByteVec __attribute__((vector_size(kLanes)));

struct F16 { uint16_t bits; };
struct BF16 { uint16_t bits; };

template <class T>
INLINE T read(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void write(void* to, T value) { memcpy(to, &value, sizeof value); }

// Left alone, GCC reorders unrolled integer sums and their loads until it runs out of registers.
INLINE IntVec in_register(IntVec v) {
#if defined(__AVX2__)
  asm volatile("" : "+v"(v));
#elif defined(__ARM_FEATURE_DOTPROD)
  asm volatile("" : "+w"(v));
#endif
  return v;
}

// To GCC a prefetch has no effect, and it drops calls to a lambda that does nothing else.
INLINE void fetch(const void* line) {
  __builtin_prefetch(line);
  asm volatile("");
}

INLINE Vec to_floats(IntVec v) { return __builtin_convertvector(v, Vec); }
INLINE Vec select(IntVec where, Vec yes, Vec no) { return (Vec)((where & (IntVec)yes) | (~where & (IntVec)no)); }

#if defined(KVCHAT_X86)

INLINE void narrow(float x, F16* to) { to->bits = _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }

#if defined(KVCHAT_AVX512)

INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Vec larger(Vec a, Vec b) { return _mm512_max_ps(a, b); }
INLINE Vec load(const F16* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }
INLINE Vec load(const BF16* from) { return (Vec)((BitsVec)_mm512_cvtepu16_epi32(read<__m256i>(from)) << 16); }
INLINE Vec load(const int8_t* from) { return to_floats((IntVec)_mm512_cvtepi8_epi32(read<__m128i>(from))); }
INLINE IntVec load_bytes(const void* from) { return (IntVec)_mm512_cvtepu8_epi32(read<__m128i>(from)); }

// GCC converts a plain vector to bytes a lane at a time.
INLINE void store_codes(int16_t* to, IntVec v) { write(to, _mm512_cvtepi32_epi16((__m512i)v)); }
INLINE void store_codes(int8_t* to, IntVec v) { write(to, _mm512_cvtepi32_epi8((__m512i)v)); }

#else

INLINE __m128i eight_bytes(const void* from) { return _mm_loadl_epi64((const __m128i*)from); }

INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Vec larger(Vec a, Vec b) { return _mm256_max_ps(a, b); }
INLINE Vec load(const F16* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
INLINE Vec load(const int8_t* from) { return to_floats((IntVec)_mm256_cvtepi8_epi32(eight_bytes(from))); }
INLINE IntVec load_bytes(const void* from) { return (IntVec)_mm256_cvtepu8_epi32(eight_bytes(from)); }

// GCC makes many more instructions of a plain conversion.
INLINE __m128i to_shorts(IntVec v) {
  return _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
}
INLINE __m128i to_bytes(__m128i shorts) { return _mm_packs_epi16(shorts, shorts); }
INLINE void store_codes(int16_t* to, IntVec v) { write(to, to_shorts(v)); }
INLINE void store_codes(int8_t* to, IntVec v) { write(to, _mm_cvtsi128_si64(to_bytes(to_shorts(v)))); }

// One shuffle, where widening and shifting would be two instructions.
INLINE Vec load(const BF16* from) {
  const __m256i spread = _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7,  //
                                          -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
  return (Vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(from)), spread);
}

#endif
#else

INLINE Vec load(const BF16* from) { return (Vec)(__builtin_convertvector(read<HalfVec>(from), BitsVec) << 16); }
INLINE Vec load(const int8_t* from) { return to_floats(IntVec{from[0], from[1], from[2], from[3]}); }
INLINE IntVec load_bytes(const void* from) { return __builtin_convertvector(read<ByteVec>(from), IntVec); }
INLINE void store_codes(int16_t* to, IntVec v) { write(to, __builtin_convertvector(v, HalfVec)); }
INLINE void store_codes(int8_t* to, IntVec v) { write(to, __builtin_convertvector(v, ByteVec)); }

#if defined(KVCHAT_VARIANT_neon)

INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
INLINE Vec larger(Vec a, Vec b) { return vmaxnmq_f32(a, b); }
INLINE Vec load(const F16* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }

INLINE void narrow(float x, F16* to) {
  const float16x4_t halves = vcvt_f16_f32(vdupq_n_f32(x));
  to->bits = read<uint16_t>(&halves);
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

}  // namespace
}  // namespace kvchat
