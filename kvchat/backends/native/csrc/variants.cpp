#include "variants.h"

#if defined(KVCHAT_HAS_avx2)
#include <cpuid.h>
#elif defined(KVCHAT_HAS_neon) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace kvchat {

std::vector<const Kernels*> usable_variants() {
  std::vector<const Kernels*> usable;
#if defined(KVCHAT_HAS_avx2)
  // __builtin_cpu_supports also asks whether the operating system saves the registers.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#if defined(KVCHAT_HAS_avx512)
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (has_avx2 && has_avx512 && __builtin_cpu_supports("avx512vnni")) usable.push_back(&avx512_kernels);
#endif
#if defined(KVCHAT_HAS_avx_vnni)
  // Some compilers that can build AVX-VNNI have no name for it in __builtin_cpu_supports.
  unsigned eax, ebx, ecx, edx;
  const bool has_avx_vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1 << 4);
  if (has_avx2 && has_avx_vnni) usable.push_back(&avx_vnni_kernels);
#endif
  if (has_avx2) usable.push_back(&avx2_kernels);
#endif
#if defined(KVCHAT_HAS_neon) && defined(__APPLE__)
  usable.push_back(&neon_kernels);
#elif defined(KVCHAT_HAS_neon) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) usable.push_back(&neon_kernels);
#endif
  usable.push_back(&portable_kernels);
  return usable;
}

}  // namespace kvchat
