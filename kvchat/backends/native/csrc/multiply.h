// Matrix products. One row makes a matrix-vector kernel of it, many a matrix-matrix kernel.
#pragma once

#include "tile.h"

namespace kvchat {
namespace {

constexpr ptrdiff_t kWeightsAhead = 1024;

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

template <class T, int Height, int Panels>
__attribute__((noinline)) void multiply_tile(const Product& p, size_t row, int panel) {
  const T* panels[Panels];
  UNROLL for (int i = 0; i < Panels; i++) panels[i] = (const T*)(p.weights.data + (panel + i) * p.weights.panel_bytes);
  Tile<Height, Panels> tile;
  tile.clear();
  tile.add_product(p.x.data + row * p.x.stride, p.x.stride, panels, p.weights.inputs, kWeightsAhead);
  finish(tile, p, row, panel);
}

template <class T>
void multiply_as(T*, const Product& p, int first_row, int rows, int first_panel, int panels) {
  for_each_tile(rows, panels, [&](auto height, auto width, int row, int panel) {
    multiply_tile<T, height.value, width.value>(p, first_row + row, first_panel + panel);
  });
}

void multiply(const Product& p, int first_row, int rows, int first_panel, int panels) {
  with_element(p.weights.format, [&](auto* type) { multiply_as(type, p, first_row, rows, first_panel, panels); });
}

void unpack_row(const Matrix& matrix, int row, float* out) {
  const uint8_t* panel = matrix.data + row / kPanel * matrix.panel_bytes;
  const int column = row % kPanel;
  with_element(matrix.format, [&](auto* type) {
    const auto* values = (decltype(type))panel + column / kLanes * kLanes;
    for (int k = 0; k < matrix.inputs; k++) out[k] = load(values + k * kPanel)[column % kLanes];
  });
}

}  // namespace
}  // namespace kvchat
