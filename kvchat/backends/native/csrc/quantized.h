// Products with q8 and q4 weights (formats.py), and activations that rounding.h has prepared.
#pragma once

#include "epilogue.h"
#include "rounding.h"

namespace kvchat {
namespace {

constexpr int kWordBytes = 4 * kPanel;  // one word of each output of a panel
#ifndef IR
#define IR kTileRows
#endif
#ifndef WU
#define WU UNROLL
#endif

INLINE size_t groups_in(const Matrix& matrix) { return (matrix.inputs + matrix.group - 1) / matrix.group; }

template <Format Kind, int Height, int Panels>
struct IntegerTile {
  static constexpr int kVecs = Panels * kVecsPerPanel;
  static constexpr int kCodesPerByte = Kind == Format::q4 ? 2 : 1;
  static constexpr int kWords = kRun / 4 / kCodesPerByte;  // of a run
  IntVec sums[Height][kVecs];

  // `x` is the first row's run, and the others are `stride` runs apart.
  INLINE void start(const Run* x, size_t stride) {
    UNROLL for (int row = 0; row < Height; row++)
      UNROLL for (int v = 0; v < kVecs; v++) sums[row][v] = IntVec{} + (Kind == Format::q8 ? x[row * stride].start : 0);
  }

  INLINE void add_run(const Run* x, size_t stride, const uint8_t* codes, size_t panel_bytes, ptrdiff_t ahead) {
    WU for (int word = 0; word < kWords; word++, codes += kWordBytes) {
      UNROLL for (int panel = 0; panel < Panels; panel++) PREFETCH(codes + panel * panel_bytes + ahead);
      UNROLL for (int half = 0; half < kCodesPerByte; half++) {
        IntVec weights[kVecs];
        UNROLL for (int v = 0; v < kVecs; v++) {
          const IntVec stored = read<IntVec>(codes + v / kVecsPerPanel * panel_bytes + v % kVecsPerPanel * sizeof(IntVec));
          weights[v] = Kind == Format::q8 ? Dot::q8_weights(stored) : (stored >> 4 * half) & 0x0f0f0f0f;
        }
        UNROLL for (int row = 0; row < Height; row++) {
          const IntVec four = IntVec{} + read<int32_t>(x[row * stride].codes + 16 * half + 4 * word);
          UNROLL for (int v = 0; v < kVecs; v++) {
            sums[row][v] = Dot::add(sums[row][v], weights[v], four);
            KEEP_IN_REGISTER(sums[row][v]);
          }
        }
      }
    }
  }

  // Scales the sums and adds them to `totals`. The first panel's scales and zeros are at `first`.
  INLINE void scale_into(Vec (&totals)[Height][kVecs], const Run* x, size_t stride, const Matrix& matrix, size_t first,
                         size_t scales_per_panel) const {
    UNROLL for (int v = 0; v < kVecs; v++) {
      const size_t at = first + v / kVecsPerPanel * scales_per_panel + v % kVecsPerPanel * kLanes;
      if (v % kVecsPerPanel == 0) {
        PREFETCH(matrix.scales + at + Panels * scales_per_panel);
        if (Kind == Format::q4) PREFETCH(matrix.zeros + at + Panels * scales_per_panel);
      }
      const Vec scales = load((const F16*)matrix.scales + at);
      const Vec zeros = Kind == Format::q4 ? load(matrix.zeros + at) : Vec{};
      UNROLL for (int row = 0; row < Height; row++) {
        Vec dot = Dot::finish(sums[row][v]);
        if (Kind == Format::q4) dot = fma(zeros, splat(x[row * stride].zero_weight), dot);
        totals[row][v] = fma(dot, scales * x[row * stride].scale, totals[row][v]);
      }
    }
  }
};

template <Format Kind, int Height, int Panels>
NO_INLINE void quantized_tile(const Product& p, size_t row, int panel, Lookahead ahead) {
  using Integers = IntegerTile<Kind, Height, Panels>;
  const Matrix& matrix = p.weights;
  const int runs = runs_in(matrix.inputs);
  const size_t scales_per_panel = groups_in(matrix) * kPanel;
  const uint8_t* codes = matrix.data + panel * matrix.panel_bytes;
  const uint8_t* near_end = codes + matrix.panel_bytes - ahead.end_bytes;
  const Run* x = p.rounded + row * runs;
  const Run* const row_end = x + runs;
  Tile<Height, Panels> totals;
  totals.clear();

  for (size_t scales = panel * scales_per_panel; x < row_end; scales += kPanel) {
    const Run* const group_end = x + smaller(matrix.group / kRun, row_end - x);
    while (x < group_end) {
      const Run* const first = x;
      Integers integers;
      integers.start(first, runs);
      do {
        integers.add_run(x++, runs, codes, matrix.panel_bytes, codes < near_end ? ahead.usual : ahead.near_end);
        codes += Integers::kWords * kWordBytes;
      } while (!Dot::kOneRunAtATime && x < group_end);
      integers.scale_into(totals.sums, first, runs, matrix, scales, scales_per_panel);
    }
  }
  finish(p, totals.sums[0], row, Height, panel, Panels);
}

template <Format Kind>
void multiply_quantized(const Product& p, int first_row, int rows, int first_panel, int panels) {
  for_each_tile<IR>(rows, panels, [&](auto height, auto width, int row, int panel) {
    const Lookahead ahead = lookahead(p.weights, row, width.value);
    quantized_tile<Kind, height.value, width.value>(p, first_row + row, first_panel + panel, ahead);
  });
}

// One run of one output's weights, still balanced and rotated.
INLINE void unpack_run(const Matrix& matrix, int output, int first, float* out) {
  const size_t panel = output / kPanel;
  const size_t lane = output % kPanel;
  const uint8_t* words = matrix.data + panel * matrix.panel_bytes + 4 * lane;
  const auto byte = [&](int index) { return words[index / 4 * kWordBytes + index % 4]; };
  const size_t at = (panel * groups_in(matrix) + first / matrix.group) * kPanel + lane;
  const float scale = load((const F16*)matrix.scales + at / kLanes * kLanes)[at % kLanes];
  for (int k = 0; k < kRun; k++) {
    if (matrix.format == Format::q8) {
      out[k] = scale * (byte(first + k) - kQ8Offset);
    } else {
      const int code = (byte(first / 2 + k % 16) >> k / 16 * 4) & 15;
      out[k] = scale * (code - matrix.zeros[at] / 16.f);
    }
  }
}

void unpack_quantized_row(const Matrix& matrix, int output, float* out) {
  for (int first = 0; first < matrix.inputs; first += kRun) {
    Vec run[kVecsPerRun];
    unpack_run(matrix, output, first, (float*)run);
    if (matrix.balance) {
      rotate_run(run);
      UNROLL for (int v = 0; v < kVecsPerRun; v++) run[v] *= load(matrix.balance + first + v * kLanes);
    }
    memcpy(out + first, run, smaller(kRun, matrix.inputs - first) * sizeof(float));
  }
}

}  // namespace
}  // namespace kvchat
