// Packs rows into panels: out[panel][k][lane] = rows[panel * kPanel + lane][k].
#pragma once

#include <cstring>
#include <vector>

#include "kernels.h"
#include "pool.h"

namespace kvchat {

template <class Element>
void interleave(Pool& pool, const std::vector<const uint8_t*>& rows, size_t row_bytes, uint8_t* out) {
  constexpr size_t kStretch = 32;  // copied aside first, so that the compiler sees a small fixed transposition
  const size_t length = row_bytes / sizeof(Element);
  std::lock_guard lock(pool.in_use);
  pool.run(rows.size() / kPanel, [&](size_t panel, int) {
    Element from[kPanel][kStretch] = {}, to[kStretch][kPanel];
    for (size_t first = 0; first < length; first += kStretch) {
      const size_t count = std::min(kStretch, length - first);
      for (int lane = 0; lane < kPanel; lane++) {
        const uint8_t* source = rows[panel * kPanel + lane] + first * sizeof(Element);
        if (count == kStretch) memcpy(from[lane], source, sizeof from[lane]);
        else memcpy(from[lane], source, count * sizeof(Element));
      }
      for (size_t k = 0; k < kStretch; k++)
        _Pragma("GCC unroll 16") for (int lane = 0; lane < kPanel; lane++) to[k][lane] = from[lane][k];
      memcpy(out + (panel * length + first) * sizeof to[0], to, count * sizeof to[0]);
    }
  });
}

}  // namespace kvchat
