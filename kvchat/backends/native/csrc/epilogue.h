// What products with every weight format share: where to prefetch, and what becomes of a finished tile.
#pragma once

#include "tile.h"

namespace kvchat {
namespace {

// What a tile prefetches: it starts `lead` bytes past its panels, and moves `pace` bytes for each 64 that it reads.
struct Prefetch {
  ptrdiff_t lead;
  ptrdiff_t pace = 64;
};

INLINE int panel_of(Strip strip, int index) { return strip.first_panel + index * strip.step; }

// Another core has often written these lines last, and finish() would wait for each in turn.
INLINE void prefetch_outputs(const Product& p, size_t first_row, int height, int panel) {
  for (size_t row = first_row; row < first_row + height; row++) {
    fetch(p.out.data + row * p.out.stride + panel * kPanel);
    if (p.operand.data) fetch(p.operand.data + row * p.operand.stride + panel * kPanel);
  }
}

// A lone row reads a matrix as one stream with a long lead, which is up to a tenth faster on Zen 5. Narrower vectors have
// been timed only on Zen 3, with several.
constexpr bool kReadsOneStream = kLanes == kPanel;

// How far ahead a tile prefetches. Of the `rows` that meet a panel, it has `height`, starting at `row`.
INLINE Prefetch plan_prefetch(const Matrix& weights, int row, int height, int rows, int width) {
  // A lone tile that reads several streams keeps a short lead, since a long one hinders the processor's prefetcher.
  // The kernel for GGUF's blocks prefetches a whole run at once, so it needs a longer one.
  const int close = is_blocks(weights.format) ? 4096 / width : 256;
  if (rows == 1 && kReadsOneStream) return {4096};
  if (height == rows) return {width > 1 ? close : 2048};
  // Several tiles each fetch their share of the next panel, so that memory is read evenly.
  const float per_row = 1.f / rows;
  return {ptrdiff_t(weights.panel_bytes * (1 + row * per_row)), ptrdiff_t(64 * height * per_row + 0.99f)};
}

// Covers some rows and a strip with tiles: body(Count<height>, Count<width>, row, first panel, prefetch).
template <class Body>
INLINE void for_each_product_tile(const Product& p, int first_row, int rows, Strip strip, Body body) {
  for_each_tile(rows, strip.panels, [&](auto height, auto width, int row, int index) {
    const int panel = panel_of(strip, index);
    for (int i = 0; i < width.value; i++) prefetch_outputs(p, first_row + row, height.value, panel + i * strip.step);
    body(height, width, first_row + row, panel, plan_prefetch(p.weights, row, height.value, rows, width.value));
  });
}

// out = combine(sums, operand), for one panel.
template <class Combine>
INLINE void combine_rows(int height, Rows sums, Rows operand, Rows out, Combine combine) {
  for (int row = 0; row < height; row++)
    UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
      const Vec y = load(sums.data + row * sums.stride + lane);
      const Vec other = load(operand.data + row * operand.stride + lane);
      store(out.data + row * out.stride + lane, combine(y, other));
    }
}

INLINE void apply_epilogue(Epilogue epilogue, int height, Rows sums, Rows operand, Rows out) {
  switch (epilogue) {
    case Epilogue::store: return combine_rows(height, sums, sums, out, [](Vec y, Vec) { return y; });
    case Epilogue::silu: return combine_rows(height, sums, sums, out, [](Vec y, Vec) { return silu(y); });
    case Epilogue::gelu: return combine_rows(height, sums, sums, out, [](Vec y, Vec) { return gelu(y); });
    case Epilogue::clamped: return combine_rows(height, sums, sums, out, [](Vec y, Vec) { return clamped_gate(y); });
    case Epilogue::multiply_clamped:
      return combine_rows(height, sums, operand, out, [](Vec y, Vec x) { return clamped_up(y) * x; });
    case Epilogue::add: return combine_rows(height, sums, operand, out, [](Vec y, Vec x) { return y + x; });
    case Epilogue::multiply: return combine_rows(height, sums, operand, out, [](Vec y, Vec x) { return y * x; });
  }
}

NO_INLINE void finish_panel(const Product& p, Rows sums, size_t first_row, int height, int panel) {
  const int column = panel * kPanel;
  if (p.weights.bias) apply_epilogue(Epilogue::add, height, sums, {(float*)p.weights.bias + column, 0}, sums);
  const Rows operand = from_corner(p.operand, first_row, column);
  const Rows out = from_corner(p.out, first_row, column);
  const int width = p.weights.outputs - column;
  if (width >= kPanel) return apply_epilogue(p.epilogue, height, sums, operand, out);

  // The columns beside a matrix's last ones may belong to another matrix, so these go by way of a copy.
  for (int row = 0; row < height; row++) {
    float copy[kPanel] = {};
    if (operand.data) memcpy(copy, operand.data + row * operand.stride, width * sizeof(float));
    apply_epilogue(p.epilogue, 1, from_corner(sums, row, 0), {copy, 0}, {copy, 0});
    memcpy(out.data + row * out.stride, copy, width * sizeof(float));
  }
}

template <int Height, int Vecs>
INLINE void finish(const Product& p, Vec (&sums)[Height][Vecs], size_t row, int first_panel, int step) {
  UNROLL for (int index = 0; index < Vecs / kVecsPerPanel; index++)
    finish_panel(p, {(float*)sums + index * kPanel, Vecs * kLanes}, row, Height, first_panel + index * step);
}

// Goes through a strip's inputs in stretches, for many rows: body(first input, depth, prefetch, totals). It is to add a
// stretch's products to the totals, and to pass `prefetch` to for_each_prepared_tile().
template <class Body>
INLINE void for_each_stretch(const Product& p, int first_row, int rows, Strip strip, int stretch, Body body) {
  const Matrix& matrix = p.weights;
  Vec sums[kMaxBand * kMaxStrip * kVecsPerPanel];
  const Rows totals = {(float*)sums, size_t(strip.panels) * kPanel};
  const int lines = row_bytes_of(matrix.format, stretch) * kPanel / 64;
  const float per_row = 1.f / rows;
  for (int first = 0; first < matrix.inputs; first += stretch) {
    const int depth = smaller(stretch, matrix.inputs - first);
    const uint8_t* next = matrix.data + row_bytes_of(matrix.format, first + depth) * kPanel;
    const auto prefetch = [&](int index, int row, int height) {
      const uint8_t* own = next + panel_of(strip, index) * matrix.panel_bytes;
      for_each_line_in_share(lines, row, height, per_row, [&](int line) { fetch(own + 64 * line); });
      if (first + depth == matrix.inputs) prefetch_outputs(p, first_row + row, height, panel_of(strip, index));
    };
    body(first, depth, prefetch, totals);
  }
  for (int index = 0; index < strip.panels; index++)
    finish_panel(p, from_corner(totals, 0, index * kPanel), first_row, rows, panel_of(strip, index));
}

}  // namespace
}  // namespace kvchat
