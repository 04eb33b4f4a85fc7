// Prepares activations for a quantised matrix: balances them, rotates them and rounds them to 8 bits.
// Every variant chooses its codes by the same rule.
#pragma once

#include "dot.h"

namespace kvchat {
namespace {

constexpr int kVecsPerRun = kRun / kLanes;
constexpr float kMaxCode = 127;
constexpr float kMaxNorm = 179;  // rounding can add 2, which makes the 181 of formats.py
constexpr float kRunRotationScale = 0.17677669529f;  // 1 / sqrt(kRun)

INLINE int runs_in(int inputs) { return (inputs + kRun - 1) / kRun; }

// How many activations share a scale. Once balanced and rotated, they are even enough for a wider group than q4's.
INLINE int activation_group(const Matrix& matrix) {
  if (is_blocks(matrix.format)) return kRun;
  return matrix.format == Format::q4 && matrix.balance ? kMaxGroup : matrix.group;
}

// The Hadamard transform across some vectors, in each lane. It is not normalised.
template <int Count>
INLINE void mix_vectors(Vec* vectors) {
  UNROLL for (int distance = 1; distance < Count; distance *= 2)
    UNROLL for (int pair = 0; pair < Count / 2; pair++) {
      Vec* low = vectors + pair / distance * 2 * distance + pair % distance;
      const Vec difference = *low - low[distance];
      *low += low[distance];
      low[distance] = difference;
    }
}

// The orthonormal Hadamard transform of one run. It is its own inverse.
INLINE void rotate_run(Vec* run) {
  UNROLL for (int v = 0; v < kVecsPerRun; v++) run[v] = mix_lanes(run[v]);
  mix_vectors<kVecsPerRun>(run);
  UNROLL for (int v = 0; v < kVecsPerRun; v++) run[v] *= kRunRotationScale;
}

// The run that starts at input `first`, as the matrix's codes expect it.
INLINE void transform_run(const Matrix& matrix, const float* x, int first, Vec* run) {
  if (first + kRun <= matrix.inputs) {
    UNROLL for (int v = 0; v < kVecsPerRun; v++) run[v] = load(x + first + v * kLanes);
  } else {
    float padded[kRun] = {};
    memcpy(padded, x + first, (matrix.inputs - first) * sizeof(float));
    UNROLL for (int v = 0; v < kVecsPerRun; v++) run[v] = load(padded + v * kLanes);
  }
  if (!matrix.balance) return;
  UNROLL for (int v = 0; v < kVecsPerRun; v++) run[v] *= load(matrix.balance + first + v * kLanes);
  rotate_run(run);
}

// The largest code that a group can have without overflowing 16 bits beside q8 weights.
// Multiplied by `inverse_top`, its values reach 1.
INLINE float largest_safe_code(const Vec* values, int runs, float inverse_top) {
  Vec pairs = splat(1);
  Vec squared_norms = {};
  for (int run = 0; run < runs; run++) {
    Vec squares = {};
    UNROLL for (int v = 0; v < kVecsPerRun; v++) {
      const Vec unit = values[run * kVecsPerRun + v] * inverse_top;
      pairs = larger(pairs, magnitude(unit + swap_lanes(unit, 1)));
      squares = fma(unit, unit, squares);
    }
    squared_norms = larger(squared_norms, add_by_sum(squares));
  }
  // Without VNNI, x86 saturates the sum of two neighbouring products, whose weights can both be 255.
  const float by_pairs = kMaxCode / largest(pairs);
  const float by_norm = kMaxNorm / __builtin_sqrtf(largest(squared_norms));
  return by_pairs < by_norm ? by_pairs : by_norm;
}

// Returns the codes' totals, as add_by_sum() does.
INLINE Vec write_run(const Vec* run, float inverse_top, float top_code, int8_t* codes) {
  int32_t rounded[kRun];
  Vec totals = {};
  UNROLL for (int v = 0; v < kVecsPerRun; v++) {
    const Vec shifted = fma(run[v] * inverse_top, splat(top_code), splat(kRounder));
    memcpy(rounded + v * kLanes, &shifted, sizeof shifted);
    totals += shifted - kRounder;
  }
  for (int i = 0; i < kRun; i++) codes[i] = int8_t(rounded[i]);
  return add_by_sum(totals);
}

// Activations that share a scale, on their way to codes.
struct Group {
  Vec* values;
  int runs;
  float top;  // the largest magnitude; NaN if any value is not finite, and then all are taken as zero
  float inverse_top;
  float top_code;
};

INLINE Group transform_group(const Matrix& matrix, const float* x, int first, int runs, Vec* values) {
  Vec tops = {};
  Vec poison = {};
  for (int run = 0; run < runs; run++) {
    Vec own[kVecsPerRun];
    transform_run(matrix, x, first + run * kRun, own);
    UNROLL for (int v = 0; v < kVecsPerRun; v++) {
      values[run * kVecsPerRun + v] = own[v];
      tops = larger(tops, magnitude(own[v]));
      poison += own[v] * 0.f;
    }
  }
  const float top = larger(largest(tops), 1e-30f) + sum(poison);
  if (top == top) return {values, runs, top, 1 / top, kMaxCode};
  memset(values, 0, runs * kRun * sizeof(float));
  return {values, runs, top, 0, kMaxCode};
}

// What blocks.h needs to know of a run besides its codes.
INLINE void add_block_sums(Format format, Vec totals, Run& run) {
  // With 16-bit sums, a byte is multiplied a nibble at a time, and its offset lies in the high one.
  const int byte_offset = Dot::kWidensEachRun ? kQ8Offset / 16 : Dot::kByteOffset;
  const int offset = fills_bytes(format) ? byte_offset : middle_level(format);
  int second_half[2] = {};
  if (steps_per_run(format) == 2)
    UNROLL for (int i = kRun / 2; i < kRun; i++) second_half[i % 4 / 2] += run.codes[i];
  if (format == Format::linear2) {
    run.first_total = run.scale * (totals[0] + totals[2] - second_half[0] - second_half[1]);
    run.total = run.scale * (second_half[0] + second_half[1]);
    return;
  }
  if (steps_per_run(format) == 2) run.second_start = Dot::start(offset, second_half[0], second_half[1]);
  else run.total = run.scale * (totals[0] + totals[2]);
  run.start = Dot::start(offset, int(totals[0]) - second_half[0], int(totals[2]) - second_half[1]);
}

INLINE void write_group(Format format, const Group& group, Run* out) {
  for (int run = 0; run < group.runs; run++) {
    const Vec totals = write_run(group.values + run * kVecsPerRun, group.inverse_top, group.top_code, out[run].codes);
    out[run].scale = group.top / group.top_code;
    if (is_blocks(format)) return add_block_sums(format, totals, out[run]);  // their group is one run
    out[run].start = Dot::start(Dot::kByteOffset, int(totals[0]), int(totals[2]));
    out[run].zero_weight = (totals[0] + totals[2]) / -16;
    if (!Dot::kWidensEachRun && run > 0) out[0].start += out[run].start;  // the whole group is one sum
  }
}

void round_row(const Matrix& matrix, const float* x, Run* out) {
  // Each stage waits for the one before, so several groups go through them together.
  constexpr int kStretch = 4 * kMaxGroup;
  const int width = activation_group(matrix);
  for (int start = 0; start < matrix.inputs; start += kStretch) {
    Vec values[kStretch / kLanes];
    Group groups[kStretch / kRun];
    int count = 0;
    for (int first = start; first < smaller(start + kStretch, matrix.inputs); first += width) {
      const int runs = runs_in(smaller(width, matrix.inputs - first));
      groups[count++] = transform_group(matrix, x, first, runs, values + (first - start) / kLanes);
    }
    if (matrix.format == Format::q8)
      for (int i = 0; i < count; i++)
        groups[i].top_code = largest_safe_code(groups[i].values, groups[i].runs, groups[i].inverse_top);
    for (int i = 0; i < count; i++) write_group(matrix.format, groups[i], out + (start + i * width) / kRun);
  }
}

}  // namespace
}  // namespace kvchat
