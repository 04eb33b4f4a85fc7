// Matrix products. One row makes a matrix-vector kernel of it, many a matrix-matrix kernel.
#pragma once

#include "quantized.h"

namespace kvchat {
namespace {

template <class T, int Height, int Panels>
__attribute__((noinline)) void multiply_tile(const Product& p, size_t row, int panel, ptrdiff_t ahead) {
  const T* panels[Panels];
  UNROLL for (int i = 0; i < Panels; i++) panels[i] = (const T*)(p.weights.data + (panel + i) * p.weights.panel_bytes);
  Tile<Height, Panels> tile;
  tile.clear();
  const float* x = p.x.data + row * p.x.stride;
  const int tail = Panels == 1 ? 0 : smaller(p.weights.inputs, ahead / (kPanel * sizeof(T)));
  const int head = p.weights.inputs - tail;
  tile.add_product(x, p.x.stride, panels, head, ahead);
  if constexpr (Panels > 1) {  // see prefetch_distance
    UNROLL for (int i = 0; i < Panels; i++) panels[i] += head * kPanel;
    tile.add_product(x + head, p.x.stride, panels, tail, ahead + (Panels - 1) * p.weights.panel_bytes);
  }
  finish(tile, p, row, panel);
}

template <class T>
void multiply_as(T*, const Product& p, int first_row, int rows, int first_panel, int panels) {
  for_each_tile(rows, panels, [&](auto height, auto width, int row, int panel) {
    multiply_tile<T, height.value, width.value>(p, first_row + row, first_panel + panel,
                                                prefetch_distance(p.weights, row, width.value));
  });
}

void multiply(const Product& p, int first_row, int rows, int first_panel, int panels) {
  if (p.weights.format == Format::q8) multiply_quantized<false>(p, first_row, rows, first_panel, panels);
  if (p.weights.format == Format::q4) multiply_quantized<true>(p, first_row, rows, first_panel, panels);
  with_element(p.weights.format, [&](auto* type) { multiply_as(type, p, first_row, rows, first_panel, panels); });
}

void unpack_row(const Matrix& matrix, int row, float* out) {
  if (matrix.scales) return unpack_quantized_row(matrix, row, out);
  const uint8_t* panel = matrix.data + row / kPanel * matrix.panel_bytes;
  const int column = row % kPanel;
  with_element(matrix.format, [&](auto* type) {
    const auto* values = (decltype(type))panel + column / kLanes * kLanes;
    for (int k = 0; k < matrix.inputs; k++) out[k] = load(values + k * kPanel)[column % kLanes];
  });
}

}  // namespace
}  // namespace kvchat
