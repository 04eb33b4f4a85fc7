// What products with every weight format share: where to prefetch, and what becomes of a finished tile.
#pragma once

#include "tile.h"

namespace kvchat {
extern int T[16];
namespace {

// How many bytes ahead of itself each of a tile's panels is prefetched.
struct Lookahead {
  ptrdiff_t usual;
  ptrdiff_t near_end;  // of the panel
  size_t end_bytes;    // how near that is
};

// The first tile of some panels fetches just ahead of itself, and at their end goes on in the next
// tile's panels. Later tiles find their panels cached, and fetch the next ones whole.
INLINE Lookahead lookahead(const Matrix& weights, int row, int panels) {
  const ptrdiff_t next_tile = panels * weights.panel_bytes;
  if (row > 0) return {next_tile, next_tile, 0};
  const ptrdiff_t distance = panels > 1 ? T[0] : T[1];
  return {distance, distance + next_tile - ptrdiff_t(weights.panel_bytes), size_t(distance)};
}

// `operand` and `out` have room for whole vectors.
INLINE void finish_row(const Product& p, const Vec* sums, int column, int count, const float* operand, float* out) {
  for (int at = 0; at < count; at += kLanes) {
    Vec y = sums[at / kLanes];
    if (p.weights.bias) y += load(p.weights.bias + column + at);
    if (p.epilogue == Epilogue::add) y += load(operand + at);
    if (p.epilogue == Epilogue::multiply) y *= load(operand + at);
    if (p.epilogue == Epilogue::silu) y = silu(y);
    store(out + at, y);
  }
}

// `sums` is [height][panels * kVecsPerPanel].
NO_INLINE void finish(const Product& p, const Vec* sums, size_t first_row, int height, int panel, int panels) {
  const int column = panel * kPanel;
  const int count = smaller(panels * kPanel, p.weights.outputs - column);
  for (size_t row = first_row; row < first_row + height; row++, sums += panels * kVecsPerPanel) {
    const float* operand = p.operand.data ? p.operand.data + row * p.operand.stride + column : nullptr;
    float* out = p.out.data + row * p.out.stride + column;
    if (count % kLanes == 0) {
      finish_row(p, sums, column, count, operand, out);
      continue;
    }
    // The columns beside a matrix's last ones may belong to another matrix.
    float padded[kWidestTile * kPanel] = {};
    if (operand) memcpy(padded, operand, count * sizeof(float));
    finish_row(p, sums, column, count, padded, padded);
    memcpy(out, padded, count * sizeof(float));
  }
}

}  // namespace
}  // namespace kvchat
