// The passes over a whole vocabulary that sampling needs.
#pragma once

#include "simd.h"

namespace kvchat {
namespace {

constexpr float kNoScore = -__builtin_inff();

// The vector of scores at `first`, padded where it reaches past the last.
INLINE Vec load_scores(const float* scores, int first, int count) {
  if (first + kLanes <= count) return load(scores + first);
  float padded[kLanes];
  for (int lane = 0; lane < kLanes; lane++) padded[lane] = first + lane < count ? scores[first + lane] : kNoScore;
  return load(padded);
}

float top_score(const float* scores, int count) {
  Vec tops = splat(kNoScore);
  for (int first = 0; first < count; first += kLanes) tops = larger(load_scores(scores, first, count), tops);
  return largest(tops);
}

// Returns the sum of the weights, exp((score - top) / temperature), and writes them unless `weights` is null.
float exponentiate(const float* scores, int count, float top, float temperature, float* weights) {
  const float sharpness = 1 / temperature;
  Vec totals = {};
  for (int first = 0; first < count; first += kLanes) {
    const Vec own = exp_negative((load_scores(scores, first, count) - top) * sharpness);
    totals += own;
    if (weights) memcpy(weights + first, &own, smaller(kLanes, count - first) * sizeof(float));
  }
  return sum(totals);
}

// Lists the indices of the scores that reach the bound, in order. Returns how many there are.
int find_at_least(const float* scores, int count, float bound, int32_t* found) {
  constexpr int kStretch = 64;  // most stretches hold none, and one comparison shows it
  int total = 0;
  for (int first = 0; first < count; first += kStretch) {
    const int length = smaller(kStretch, count - first);
    if (top_score(scores + first, length) < bound) continue;
    for (int index = first; index < first + length; index++)
      if (scores[index] >= bound) found[total++] = index;
  }
  return total;
}

}  // namespace
}  // namespace kvchat
