// What products with every weight format share: where to prefetch, and what becomes of a finished tile.
#pragma once

#include "tile.h"

namespace kvchat {
namespace {

// The first tile of a panel fetches just ahead of itself; later ones find it cached, and fetch the
// next. A wide tile reads several panels at once, and near their end must fetch from past them all.
INLINE ptrdiff_t prefetch_distance(const Matrix& weights, int row, int panels) {
  return row ? weights.panel_bytes : panels > 1 ? 512 : 2048;
}

template <int Height, int Panels>
INLINE void finish(Tile<Height, Panels>& tile, const Product& p, size_t row, int panel) {
  const int column = panel * kPanel;
  if (p.weights.bias) tile.add_from(p.weights.bias + column, 0);
  if (p.residual.data) tile.add_from(p.residual.data + row * p.residual.stride + column, p.residual.stride);
  float* out = p.out.data + row * p.out.stride;
  if (!p.gated) return tile.store_to(out + column, p.out.stride);
  constexpr int kHalf = kVecsPerPanel / 2;
  UNROLL for (int r = 0; r < Height; r++)
    UNROLL for (int v = 0; v < Panels * kHalf; v++) {
      const int gate = v / kHalf * kVecsPerPanel + v % kHalf;
      store(out + r * p.out.stride + column / 2 + v * kLanes, silu(tile.sums[r][gate]) * tile.sums[r][gate + kHalf]);
    }
}

}  // namespace
}  // namespace kvchat
