// Products of many rows with q4 weights. A stretch of a panel is unpacked once, and then meets all the rows.
#pragma once

#include "quantized.h"

namespace kvchat {
namespace {

constexpr int kMaxRuns = kMaxGroup / kRun;

// The runs of a panel whose activations share a scale. Their own scales are whole multiples of a unit, below 4,096, so
// that all their products add up in 32 bits. That is exact for the largest, and off by half a unit for the others.
struct Unpacked {
  IntVec words[kMaxRuns][kRun / 4][kVecsPerPanel];
  IntVec multiples[kMaxRuns][kVecsPerPanel];  // as Multiples::add() takes them
  Vec zeros[kMaxRuns][kVecsPerPanel];         // times the multiples
  Vec units[kVecsPerPanel];
};

INLINE void unpack_runs(const Matrix& matrix, size_t panel, int first_run, int runs, Unpacked& out) {
  const auto factors_of = [&](int run) {
    const size_t group = panel * groups_in(matrix) + ((first_run + run) * kRun >> __builtin_ctz(matrix.group));
    return GroupScales{matrix.scales + group * kPanel, matrix.zeros + group * kPanel, 0};
  };
  UNROLL for (int v = 0; v < kVecsPerPanel; v++) {
    Vec tops = splat(0x1p-24f);
    for (int run = 0; run < runs; run++) tops = larger(magnitude(factors_of(run).scale(v)), tops);
    out.units[v] = power_of_two_below(tops) * (1.f / 2048);
    for (int run = 0; run < runs; run++) {
      const Vec multiple = factors_of(run).scale(v) / out.units[v] + kRounder - kRounder;
      out.multiples[run][v] = Multiples::factor(multiple);
      out.zeros[run][v] = multiple * factors_of(run).zero(v);
    }
  }

  constexpr int kStoredWords = kRun / 8;
  const uint8_t* stored = matrix.data + panel * matrix.panel_bytes + first_run * kStoredWords * kWordBytes;
  for (int run = 0; run < runs; run++) {
    fetch(factors_of(run + runs).scales);
    fetch(factors_of(run + runs).zeros);
    UNROLL for (int word = 0; word < kStoredWords; word++)
      UNROLL for (int v = 0; v < kVecsPerPanel; v++, stored += sizeof(IntVec)) {
        out.words[run][word][v] = read<IntVec>(stored) & 0x0f0f0f0f;
        out.words[run][kStoredWords + word][v] = read<IntVec>(stored) >> 4 & 0x0f0f0f0f;
      }
  }
}

// out = x * panels, plus what it held if `adds`.
template <int Height, int Panels>
NO_INLINE void unpacked_tile(const Run* x, size_t stride, const Unpacked* panels, int runs, Rows out, bool adds) {
  constexpr int kVecs = Panels * kVecsPerPanel;
  const auto panel = [&](int v) -> const Unpacked& { return panels[v / kVecsPerPanel]; };
  IntVec dots[Height][kVecs];
  for_each_sum<Height, kVecs>([&](int row, int v) { dots[row][v] = IntVec{}; });
  if (2 * Height * kVecs > kAccumulators) KEEP_IN_MEMORY(dots);
  NO_UNROLL for (int run = 0; run < runs; run++) {
    IntVec sums[Height][kVecs];
    for_each_sum<Height, kVecs>([&](int row, int v) { sums[row][v] = IntVec{}; });
    UNROLL for (int word = 0; word < kRun / 4; word++) {
      const auto right = [&](int v) { return panel(v).words[run][word][v % kVecsPerPanel]; };
      add_word<Dot>(sums, right, x[run].codes + 4 * word, stride * sizeof(Run));
    }
    for_each_sum<Height, kVecs>([&](int row, int v) {
      dots[row][v] = Multiples::add(dots[row][v], sums[row][v], panel(v).multiples[run][v % kVecsPerPanel]);
    });
  }

  Vec totals[Height][kVecs];
  for_each_sum<Height, kVecs>([&](int row, int v) { totals[row][v] = Multiples::total(dots[row][v]); });
  NO_UNROLL for (int run = 0; run < runs; run++)
    for_each_sum<Height, kVecs>([&](int row, int v) {
      const Vec zero = panel(v).zeros[run][v % kVecsPerPanel];
      totals[row][v] = fma(zero, splat(x[row * stride + run].zero_weight), totals[row][v]);
    });
  for_each_sum<Height, kVecs>([&](int row, int v) {
    float* to = out.data + row * out.stride + v * kLanes;
    const Vec y = totals[row][v] * panel(v).units[v % kVecsPerPanel];
    store(to, fma(y, splat(x[row * stride].scale), adds ? load(to) : Vec{}));
  });
}

void multiply_unpacked(const Product& p, int first_row, int rows, Strip strip) {
  const size_t stride = runs_in(p.weights.inputs);
  const int stretch = activation_group(p.weights);
  for_each_stretch(p, first_row, rows, strip, stretch, [&](int first, int depth, auto prefetch, Rows totals) {
    const Run* x = p.rounded + first_row * stride + first / kRun;
    const int runs = runs_in(depth);
    const auto unpack = [&](int index, Unpacked& to) {
      unpack_runs(p.weights, panel_of(strip, index), first / kRun, runs, to);
    };
    const auto multiply = [&](auto height, auto width, int row, int index, const Unpacked* panels) {
      const Rows out = from_corner(totals, row, index * kPanel);
      unpacked_tile<height.value, width.value>(x + row * stride, stride, panels, runs, out, first > 0);
    };
    for_each_prepared_tile<Unpacked>(rows, strip.panels, unpack, prefetch, multiply);
  });
}

}  // namespace
}  // namespace kvchat
