// The register tile: the one inner loop behind matrix products, attention scores and attention values.
#pragma once

#include "simd.h"

namespace kvchat {
namespace {

template <int N>
struct Count { static constexpr int value = N; };

constexpr int kTileRows = kAccumulators / kVecsPerPanel;

template <int Height, int Panels>
struct Tile {
  static constexpr int kVecs = Panels * kVecsPerPanel;
  Vec sums[Height][kVecs];

  INLINE void clear() {
    UNROLL for (int row = 0; row < Height; row++)
      UNROLL for (int v = 0; v < kVecs; v++) sums[row][v] = Vec{};
  }

  INLINE void add_from(const float* from, size_t stride) {
    UNROLL for (int row = 0; row < Height; row++)
      UNROLL for (int v = 0; v < kVecs; v++) sums[row][v] += load(from + row * stride + v * kLanes);
  }

  INLINE void store_to(float* to, size_t stride) const {
    UNROLL for (int row = 0; row < Height; row++)
      UNROLL for (int v = 0; v < kVecs; v++) store(to + row * stride + v * kLanes, sums[row][v]);
  }

  // sums += a[Height][depth] * panels[depth][kPanel], prefetching `ahead` bytes past what is read.
  template <class T>
  INLINE void add_product(const float* a, size_t stride, const T* const (&panels)[Panels], int depth, ptrdiff_t ahead) {
    NO_UNROLL for (ptrdiff_t k = 0; k < depth; k++) {
      UNROLL for (int p = 0; p < Panels; p++) __builtin_prefetch((const char*)(panels[p] + k * kPanel) + ahead);
      add_outer(a, stride, panels, k);
    }
  }

 private:
  template <class T>
  INLINE void add_outer(const float* a, size_t stride, const T* const (&panels)[Panels], ptrdiff_t k) {
    auto right = [&](int v) { return load(panels[v / kVecsPerPanel] + k * kPanel + v % kVecsPerPanel * kLanes); };
    // Whichever operand needs fewer registers stays in them.
    if constexpr (Height >= kVecs) {
      Vec held[kVecs];
      UNROLL for (int v = 0; v < kVecs; v++) held[v] = right(v);
      UNROLL for (int row = 0; row < Height; row++) {
        const Vec left = splat(a[row * stride + k]);
        UNROLL for (int v = 0; v < kVecs; v++) sums[row][v] = fma(left, held[v], sums[row][v]);
      }
    } else {
      Vec held[Height];
      UNROLL for (int row = 0; row < Height; row++) held[row] = splat(a[row * stride + k]);
      UNROLL for (int v = 0; v < kVecs; v++) {
        const Vec column = right(v);
        UNROLL for (int row = 0; row < Height; row++) sums[row][v] = fma(held[row], column, sums[row][v]);
      }
    }
  }
};

template <int Most, class Body>
INLINE void with_count(int count, Body body) {
  if (count == Most) return body(Count<Most>{});
  if constexpr (Most > 1) with_count<Most - 1>(count, body);
}

// Covers rows x panels with tiles: body(Count<height>, Count<width>, row, panel).
// Short tiles are wide, so that enough independent sums are in flight.
template <int Tallest = kTileRows, class Body>
INLINE void for_each_tile(int rows, int panels, Body body) {
  if (rows <= Tallest / 2) {
    with_count<Tallest / 2>(rows, [&](auto height) {
      int panel = 0;
      for (; panel + 2 <= panels; panel += 2) body(height, Count<2>{}, 0, panel);
      if (panel < panels) body(height, Count<1>{}, 0, panel);
    });
    return;
  }
  const int tiles = (rows + Tallest - 1) / Tallest;
  for (int panel = 0; panel < panels; panel++)
    for (int tile = 0, row = 0; tile < tiles; tile++) {
      const int count = (rows - row + tiles - tile - 1) / (tiles - tile);  // 8 rows are 4 + 4, not 6 + 2
      with_count<Tallest>(count, [&](auto height) { body(height, Count<1>{}, row, panel); });
      row += count;
    }
}

}  // namespace
}  // namespace kvchat
