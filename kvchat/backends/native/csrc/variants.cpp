#include "variants.h"

#if defined(KVCHAT_HAS_avx2)
#include <cpuid.h>
#elif defined(KVCHAT_HAS_neon) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace kvchat {
namespace {

#if defined(KVCHAT_HAS_avx2)

// __builtin_cpu_supports also asks whether the operating system saves the registers.
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

[[maybe_unused]] bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

[[maybe_unused]] bool has_avx512_vnni() { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }

// Some compilers that can build AVX-VNNI have no name for it in __builtin_cpu_supports.
[[maybe_unused]] bool has_avx_vnni() {
  constexpr unsigned kAvxVnniBit = 1 << 4;
  unsigned eax, ebx, ecx, edx;
  return has_avx2() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & kAvxVnniBit);
}

#elif defined(KVCHAT_HAS_neon)

bool has_dot_products() {
#if defined(__APPLE__)
  return true;
#elif defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return false;
#endif
}

#endif

}  // namespace

const std::vector<Variant>& built_variants() {
  static const std::vector<Variant> variants = {
#if defined(KVCHAT_HAS_avx512_vnni)
      {avx512_vnni_kernels, has_avx512_vnni()},
#endif
#if defined(KVCHAT_HAS_avx512)
      {avx512_kernels, has_avx512()},
#endif
#if defined(KVCHAT_HAS_avx_vnni)
      {avx_vnni_kernels, has_avx_vnni()},
#endif
#if defined(KVCHAT_HAS_avx2)
      {avx2_kernels, has_avx2()},
#endif
#if defined(KVCHAT_HAS_neon)
      {neon_kernels, has_dot_products()},
#endif
      {portable_kernels, true},
  };
  return variants;
}

}  // namespace kvchat
