// Products with q8 and q4 weights (formats.py), and activations that rounding.h has prepared.
#pragma once

#include "epilogue.h"
#include "rounding.h"

namespace kvchat {
namespace {

constexpr int kWordBytes = 4 * kPanel;  // one word of each output of a panel

INLINE size_t groups_in(const Matrix& matrix) {
  return (matrix.inputs + matrix.group - 1) >> __builtin_ctz(matrix.group);
}

// Where a tile has got to in its rows of activations and its panels of weights.
struct Cursor {
  const Run* x;  // of the first row
  size_t x_stride;
  const uint8_t* codes;  // of the first panel
  size_t codes_stride;   // between panels
  const uint8_t* prefetched;
  ptrdiff_t pace;
};

INLINE Cursor start_of_tile(const Product& p, size_t first_row, int panel, int step, Prefetch prefetch) {
  const size_t runs = runs_in(p.weights.inputs);
  const uint8_t* codes = p.weights.data + panel * p.weights.panel_bytes;
  const Run* x = p.rounded + first_row * runs;
  return {x, runs, codes, step * p.weights.panel_bytes, codes + prefetch.lead, prefetch.pace};
}

// Is called once for each word of codes that a tile reads.
template <int Height, int Panels>
INLINE void prefetch_word(Cursor& at) {
  UNROLL for (int panel = 0; panel < Panels; panel++) fetch(at.prefetched + panel * at.codes_stride);
  at.prefetched += Height <= kTileRows / 2 ? kWordBytes : at.pace;  // a short tile is always alone
}

// One group's scales and zeros, for each of a tile's panels.
struct GroupScales {
  const uint16_t* scales;
  const uint8_t* zeros;
  size_t stride;  // between the tile's panels

  INLINE size_t at(int v) const { return v / kVecsPerPanel * stride + v % kVecsPerPanel * kLanes; }
  INLINE Vec scale(int v) const { return load((const F16*)scales + at(v)); }
  INLINE Vec zero(int v) const { return load(zeros + at(v)); }

  // Moves to the next group. The scales are streams too slow for the processor's own prefetcher.
  template <Format Kind, int Panels>
  INLINE void advance() {
    constexpr int kAhead = 4 * kPanel;
    UNROLL for (int panel = 0; panel < Panels; panel++) {
      fetch(scales + panel * stride + kAhead);
      if (Kind == Format::q4) fetch(zeros + panel * stride + kAhead);
    }
    scales += kPanel;
    if (Kind == Format::q4) zeros += kPanel;
  }
};

// Multiplies a word of weights by each row's four codes from `input` on. weights(at) reads a vector of them.
template <int Height, int Vecs, class Weights>
INLINE void add_word(IntVec (&sums)[Height][Vecs], const Cursor& at, int input, Weights weights) {
  const auto right = [&](int v) {
    return weights(at.codes + v / kVecsPerPanel * at.codes_stride + v % kVecsPerPanel * sizeof(IntVec));
  };
  add_word<Dot>(sums, right, at.x->codes + input, at.x_stride * sizeof(Run));
}

// The inner loop. Adds one run's products to the sums, and moves past the run.
template <Format Kind, int Height, int Vecs>
INLINE void add_run(IntVec (&sums)[Height][Vecs], Cursor& at) {
  constexpr int kCodesPerByte = Kind == Format::q4 ? 2 : 1;
  UNROLL for (int word = 0; word < kRun / 4 / kCodesPerByte; word++, at.codes += kWordBytes) {
    prefetch_word<Height, Vecs / kVecsPerPanel>(at);
    UNROLL for (int half = 0; half < kCodesPerByte; half++)
      add_word(sums, at, 16 * half + 4 * word, [&](const uint8_t* words) {
        const IntVec stored = read<IntVec>(words);
        return Kind == Format::q8 ? Dot::q8_weights(stored) : (stored >> 4 * half) & 0x0f0f0f0f;
      });
  }
  at.x++;
}

// The dot products of some runs with q8 weights, which have one scale for them all.
template <int Height, int Vecs>
INLINE void dot_q8(Vec (&dots)[Height][Vecs], Cursor& at, int runs, GroupScales& group) {
  IntVec sums[Height][Vecs];
  IntVec widened[Height][Vecs];
  const auto start = [&](int row, int v) { sums[row][v] = broadcast_word(&at.x[row * at.x_stride].start); };
  const auto widen = [&](int row, int v) { widened[row][v] += Dot::widen(sums[row][v]); };

  for_each_sum<Height, Vecs>([&](int row, int v) { widened[row][v] = IntVec{}; });
  if (!Dot::kWidensEachRun) for_each_sum<Height, Vecs>(start);
  do {
    if (Dot::kWidensEachRun) for_each_sum<Height, Vecs>(start);
    add_run<Format::q8>(sums, at);
    if (Dot::kWidensEachRun) for_each_sum<Height, Vecs>(widen);
  } while (--runs);
  if (!Dot::kWidensEachRun) for_each_sum<Height, Vecs>(widen);

  for_each_sum<Height, Vecs>([&](int row, int v) { dots[row][v] = to_floats(widened[row][v]) * group.scale(v); });
  group.advance<Format::q8, Vecs / kVecsPerPanel>();
}

// The dot products of some runs with q4 weights, which may span several of their groups.
template <int Height, int Vecs>
INLINE void dot_q4(Vec (&dots)[Height][Vecs], Cursor& at, int runs, GroupScales& group, int runs_per_group) {
  for_each_sum<Height, Vecs>([&](int row, int v) { dots[row][v] = Vec{}; });
  NO_UNROLL for (int run = 1; run <= runs; run++) {
    const Run* x = at.x;
    IntVec sums[Height][Vecs];
    for_each_sum<Height, Vecs>([&](int row, int v) { sums[row][v] = IntVec{}; });
    add_run<Format::q4>(sums, at);
    if (2 * Height * Vecs > kAccumulators) KEEP_IN_MEMORY(dots);  // or GCC spills the sums instead
    UNROLL for (int v = 0; v < Vecs; v++) {
      KEEP_LOADS_HERE();
      const Vec scale = group.scale(v);
      const Vec zero = group.zero(v);
      UNROLL for (int row = 0; row < Height; row++) {
        const Vec steps = fma(zero, splat(x[row * at.x_stride].zero_weight), to_floats(Dot::widen(sums[row][v])));
        dots[row][v] = fma(steps, scale, dots[row][v]);
      }
    }
    if ((run & (runs_per_group - 1)) == 0) group.advance<Format::q4, Vecs / kVecsPerPanel>();
  }
}

template <Format Kind, int Height, int Panels>
NO_INLINE void quantized_tile(const Product& p, size_t first_row, int panel, int step, Prefetch prefetch) {
  constexpr int kVecs = Panels * kVecsPerPanel;
  const Matrix& matrix = p.weights;
  const int runs = runs_in(matrix.inputs);
  const int runs_per_scale = activation_group(matrix) / kRun;
  const int runs_per_group = matrix.group / kRun;
  Cursor at = start_of_tile(p, first_row, panel, step, prefetch);
  const size_t scales_per_panel = groups_in(matrix) * kPanel;
  const uint8_t* zeros = Kind == Format::q4 ? matrix.zeros + panel * scales_per_panel : nullptr;
  GroupScales group{matrix.scales + panel * scales_per_panel, zeros, step * scales_per_panel};

  Vec totals[Height][kVecs];
  for_each_sum<Height, kVecs>([&](int row, int v) { totals[row][v] = Vec{}; });
  for (int done = 0; done < runs; done += runs_per_scale) {
    const Run* x = at.x;
    const int count = smaller(runs_per_scale, runs - done);
    Vec dots[Height][kVecs];
    if constexpr (Kind == Format::q8) dot_q8(dots, at, count, group);
    else dot_q4(dots, at, count, group, runs_per_group);
    for_each_sum<Height, kVecs>([&](int row, int v) {
      totals[row][v] = fma(dots[row][v], splat(x[row * at.x_stride].scale), totals[row][v]);
    });
  }
  finish(p, totals, first_row, panel, step);
}

template <Format Kind>
void multiply_quantized(const Product& p, int first_row, int rows, Strip strip) {
  for_each_product_tile(p, first_row, rows, strip, [&](auto height, auto width, int row, int panel, Prefetch prefetch) {
    quantized_tile<Kind, height.value, width.value>(p, row, panel, strip.step, prefetch);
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
