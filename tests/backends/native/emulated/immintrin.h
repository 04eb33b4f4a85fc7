// Takes the place of the compiler's header, so that an x86 variant runs on any processor, through SIMDe.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx2.h>
#include <simde/x86/avx512/blend.h>
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/cvt.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/permutex2var.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/avx512/test.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

#include <cstring>

// SIMDe 0.7 lacks the rest. Each is made of those that it has.

template <class Result, class Source, class Widen>
Result widen_by_halves(Source source, Widen widen) {
  Result result;
  for (int half = 0; half < 2; half++) {
    simde__m128i narrow = {};
    memcpy(&narrow, (const char*)&source + half * sizeof source / 2, sizeof source / 2);
    const auto wide = widen(narrow);
    memcpy((char*)&result + half * sizeof wide, &wide, sizeof wide);
  }
  return result;
}

template <class Result, class Element>
Result truncate_words(simde__m512i words) {
  Result result;
  for (int lane = 0; lane < 16; lane++) memcpy((Element*)&result + lane, (int32_t*)&words + lane, sizeof(Element));
  return result;
}

#undef _mm512_cvtepi32_epi16
#undef _mm512_cvtepi32_epi8
#undef _mm512_madd_epi16  // its alias has the wrong parameters
#undef _mm512_cvtph_ps
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu8_epi32
#undef _mm256_dpbusd_avx_epi32
#undef _mm256_dpwssd_avx_epi32
#undef _cvtss_sh
#define _mm512_cvtepi32_epi16(x) truncate_words<simde__m256i, int16_t>(x)
#define _mm512_cvtepi32_epi8(x) truncate_words<simde__m128i, int8_t>(x)
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_cvtph_ps(x) widen_by_halves<simde__m512>(x, simde_mm256_cvtph_ps)
#define _mm512_cvtepu16_epi32(x) widen_by_halves<simde__m512i>(x, simde_mm256_cvtepu16_epi32)
#define _mm512_cvtepi8_epi32(x) widen_by_halves<simde__m512i>(x, simde_mm256_cvtepi8_epi32)
#define _mm512_cvtepu8_epi32(x) widen_by_halves<simde__m512i>(x, simde_mm256_cvtepu8_epi32)
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32
#define _cvtss_sh(x, rounding) simde_mm_extract_epi16(simde_mm_cvtps_ph(simde_mm_set1_ps(x), rounding), 0)
