// The register tile: the one inner loop behind matrix products, attention scores and attention values.
#pragma once

#include "simd.h"

namespace kvchat {
namespace {

template <int N>
struct Count { static constexpr int value = N; };

constexpr int kTileRows = kVecsPerPanel == 1 ? 6 : kAccumulators / kVecsPerPanel;

// In panels: as wide as the accumulators allow. So a short tile keeps enough independent sums, and
// streams from memory, in flight.
constexpr int tile_width(int rows) {
  const int height = rows < kTileRows ? rows : kTileRows;
  int width = kMaxStrip;
  while (height * width * kVecsPerPanel > kAccumulators) width /= 2;
  return width;
}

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

  // sums += a[Height][depth] * panels[depth][kPanel]. It calls prefetch(k) before each step.
  template <class T, class Ahead>
  INLINE void add_product(const float* a, size_t stride, const T* const (&panels)[Panels], int depth, Ahead prefetch) {
    // Unrolled, this loop makes GCC spill sums, at half the speed.
    NO_UNROLL for (size_t k = 0; k < size_t(depth); k++) {
      prefetch(k);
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

// Calls body(row, v) for each vector of a tile.
template <int Height, int Vecs, class Body>
INLINE void for_each_sum(Body body) {
  UNROLL for (int row = 0; row < Height; row++)
    UNROLL for (int v = 0; v < Vecs; v++) body(row, v);
}

INLINE Rows from_corner(Rows rows, size_t row, int column) {
  return rows.data ? Rows{rows.data + row * rows.stride + column, rows.stride} : rows;
}

template <int Max, class Body>
INLINE void with_count(int count, Body body) {
  if (count == Max) return body(Count<Max>{});
  if constexpr (Max > 1) with_count<Max - 1>(count, body);
}

// Covers the panels from `panel` with tiles of this width, and the rest with narrower ones: body(Count<width>, panel).
template <int Width, class Body>
INLINE void for_each_width(int panel, int panels, Body body) {
  for (; panel + Width <= panels; panel += Width) body(Count<Width>{}, panel);
  if constexpr (Width > 1) for_each_width<Width / 2>(panel, panels, body);
}

// Covers rows with tiles: body(Count<height>, row). They are as equal as can be: 8 rows are 4 + 4, not 6 + 2.
template <class Body>
INLINE void for_each_height(int rows, Body body) {
  const int tiles = (rows + kTileRows - 1) / kTileRows;
  const int shortest = rows / tiles;
  const int taller_tiles = rows % tiles;
  for (int tile = 0, row = 0; tile < tiles; tile++) {
    const int count = shortest + (tile < taller_tiles);
    with_count<kTileRows>(count, [&](auto height) { body(height, row); });
    row += count;
  }
}

// Covers rows x panels with tiles: body(Count<height>, Count<width>, row, panel).
template <class Body>
INLINE void for_each_tile(int rows, int panels, Body body) {
  if (rows <= kTileRows / 2) {
    with_count<kTileRows / 2>(rows, [&](auto height) {
      constexpr int kWidth = tile_width(height.value);
      for_each_width<kWidth>(0, panels, [&](auto width, int panel) { body(height, width, 0, panel); });
    });
    return;
  }
  for_each_width<tile_width(kTileRows)>(0, panels, [&](auto width, int panel) {
    for_each_height(rows, [&](auto height, int row) { body(height, width, row, panel); });
  });
}

// The same for many rows, and panels that are first put into a faster form, once for all rows: prepare(panel, out).
// It calls prefetch(panel, row, height) before each tile, and body gets the tile's prepared panels too.
template <class Prepared, class Prepare, class Ahead, class Body>
INLINE void for_each_prepared_tile(int rows, int panels, Prepare prepare, Ahead prefetch, Body body) {
  Prepared prepared[tile_width(kTileRows)];
  for_each_width<tile_width(kTileRows)>(0, panels, [&](auto width, int panel) {
    for (int i = 0; i < width.value; i++) prepare(panel + i, prepared[i]);
    for_each_height(rows, [&](auto height, int row) {
      for (int i = 0; i < width.value; i++) prefetch(panel + i, row, height.value);
      body(height, width, row, panel, prepared);
    });
  });
}

// Calls body(line) for one tile's share of so many cache lines, so that memory is read evenly.
template <class Body>
INLINE void for_each_line_in_share(int lines, int row, int height, float per_row, Body body) {
  const int end = lines * (row + height) * per_row + 0.5f;
  for (int line = lines * row * per_row + 0.5f; line < end; line++) body(line);
}

}  // namespace
}  // namespace kvchat
