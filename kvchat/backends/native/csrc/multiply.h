// Matrix products. The same code serves one row of activations, as in decoding, and many, as in a prefill.
#pragma once

#include "blocks.h"
#include "spans.h"
#include "unpacked.h"

namespace kvchat {
namespace {

template <class T, int Height, int Panels>
NO_INLINE void multiply_tile(const Product& p, size_t row, int panel, int step, Prefetch prefetch) {
  const Matrix& matrix = p.weights;
  const T* panels[Panels];
  UNROLL for (int i = 0; i < Panels; i++) panels[i] = (const T*)(matrix.data + (panel + i * step) * matrix.panel_bytes);
  Tile<Height, Panels> tile;
  tile.clear();
  const ptrdiff_t pace = (prefetch.pace * kPanel * sizeof(T) + 63) / 64;
  tile.add_product(p.x.data + row * p.x.stride, p.x.stride, panels, matrix.inputs, [&](ptrdiff_t k) {
    UNROLL for (int i = 0; i < Panels; i++) fetch((const char*)panels[i] + prefetch.lead + k * pace);
  });

  // A copy, because sums whose address is taken would not stay in registers.
  Vec sums[Height][Panels * kVecsPerPanel];
  tile.store_to((float*)sums, Panels * kPanel);
  finish(p, sums, row, panel, step);
}

template <class T>
void multiply_in_spans(const Product& p, int first_row, int rows, Strip strip) {
  for_each_stretch(p, first_row, rows, strip, kSpan, [&](int first, int depth, auto prefetch, Rows totals) {
    const auto rows_of = [&](int index) {
      const T* panel = (const T*)(p.weights.data + panel_of(strip, index) * p.weights.panel_bytes);
      return [=](int k) { return panel + (first + k) * kPanel; };
    };
    const Span* x = p.spans.data + first / kSpan * p.spans.stride + first_row;
    multiply_span<T>(x, rows, depth, strip.panels, rows_of, prefetch, totals, first > 0);
  });
}

template <class T>
void multiply_as(T*, const Product& p, int first_row, int rows, Strip strip) {
  if (p.spans.data) return multiply_in_spans<T>(p, first_row, rows, strip);
  for_each_product_tile(p, first_row, rows, strip, [&](auto height, auto width, int row, int panel, Prefetch prefetch) {
    multiply_tile<T, height.value, width.value>(p, row, panel, strip.step, prefetch);
  });
}

int strip_width(Format format, int rows) {
  if (has_grid(format) && rows <= kTileRows / 2) return 1;  // its codes then stay in L1
  if (rows == 1 && kReadsOneStream) return 1;
  const int width = tile_width(rows);
  // These tiles have float sums beside their integer ones. A tall tile must keep both in registers.
  const bool is_crowded = (format == Format::q4 || is_blocks(format)) && rows > kTileRows / 2;
  return is_crowded && width > 1 ? width / 2 : width;
}

void multiply(const Product& p, int first_row, int rows, Strip strip, void* scratch) {
  if (p.weights.format == Format::q4 && rows >= kManyRows) return multiply_unpacked(p, first_row, rows, strip);
  if (p.weights.format == Format::q8) multiply_quantized<Format::q8>(p, first_row, rows, strip);
  if (p.weights.format == Format::q4) multiply_quantized<Format::q4>(p, first_row, rows, strip);
  with_block_format(p.weights.format, [&](auto kind) {
    multiply_blocks<Format(kind.value)>(p, first_row, rows, strip, (uint8_t*)scratch);
  });
  with_element(p.weights.format, [&](auto* type) { multiply_as(type, p, first_row, rows, strip); });
}

void unpack_row(const Matrix& matrix, int row, float* out) {
  with_block_format(matrix.format, [&](auto kind) { unpack_block_row<Format(kind.value)>(matrix, row, out); });
  if (matrix.format == Format::q8 || matrix.format == Format::q4) unpack_quantized_row(matrix, row, out);
  const uint8_t* panel = matrix.data + row / kPanel * matrix.panel_bytes;
  const int column = row % kPanel;
  with_element(matrix.format, [&](auto* type) {
    const auto* values = (decltype(type))panel + column / kLanes * kLanes;
    for (int k = 0; k < matrix.inputs; k++) out[k] = load(values + k * kPanel)[column % kLanes];
  });
}

}  // namespace
}  // namespace kvchat
