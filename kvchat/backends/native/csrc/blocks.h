// Products with GGUF's blocks (formats.py). One kernel serves all types: they differ only in the width of a code,
// and in which factors they have. Each run of activations has its own scale.
#pragma once

#include "quantized.h"

namespace kvchat {
namespace {

// IQ4's levels, plus 128.
constexpr uint8_t kTable[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};

// Codes 4 * word to 4 * word + 3 of a run, each in a byte. `run` is where a vector's outputs have their first word.
template <Format Kind>
INLINE IntVec block_word(const uint8_t* run, int word) {
  constexpr int kHighBits = code_bits(Kind) - 4;
  const auto stored = [&](int index) { return read<BitsVec>(run + index * kWordBytes); };
  if constexpr (Kind == Format::linear8) return (IntVec)stored(word);
  const BitsVec low = (stored(word % 4) >> word / 4 * 4) & 0x0f0f0f0f;
  if constexpr (Kind == Format::table4) return look_up(kTable, (IntVec)low);
  if constexpr (Kind == Format::linear4) return (IntVec)low;
  const int shift = word * kHighBits % 8;
  const BitsVec high = stored(4 + word * kHighBits / 8);
  const BitsVec moved = shift < 4 ? high << (4 - shift) : high >> (shift - 4);
  return (IntVec)(low | (moved & 0x10101010u * ((1 << kHighBits) - 1)));
}

// Which bits of its codes a pass over a run multiplies.
enum class Bits { all, high, low };

// Adds the products of the inputs that share a step to the sums.
template <Format Kind, Bits Which, int Height, int Vecs>
INLINE void add_step(IntVec (&sums)[Height][Vecs], const Cursor& at, int step) {
  constexpr int kWords = kRun / 4 / steps_per_run(Kind);
  UNROLL for (int index = 0; index < kWords; index++) {
    const int word = step * kWords + index;
    add_word(sums, at, 4 * word, [&](const uint8_t* run) {
      const IntVec codes = block_word<Kind>(run, word);
      if (Which == Bits::all) return fills_bytes(Kind) ? Dot::q8_weights(codes) : codes;
      return (Which == Bits::high ? codes >> 4 : codes) & 0x0f0f0f0f;
    });
  }
}

// The dot products of the inputs that share a step, with codes that count from the middle of their range.
template <Format Kind, int Height, int Vecs>
INLINE void dot_step(IntVec (&dots)[Height][Vecs], const Cursor& at, int step) {
  // Whole bytes would overflow 16-bit sums, so there their two halves take turns.
  constexpr bool kTakesTurns = fills_bytes(Kind) && Dot::kWidensEachRun;
  IntVec sums[Height][Vecs];
  UNROLL for (int row = 0; row < Height; row++) {
    const Run& x = at.x[row * at.x_stride];
    UNROLL for (int v = 0; v < Vecs; v++) sums[row][v] = broadcast_word(step ? &x.second_start : &x.start);
  }
  add_step<Kind, kTakesTurns ? Bits::high : Bits::all>(sums, at, step);
  for_each_sum<Height, Vecs>([&](int row, int v) { dots[row][v] = Dot::widen(sums[row][v]); });
  if constexpr (kTakesTurns) {
    for_each_sum<Height, Vecs>([&](int row, int v) { sums[row][v] = IntVec{}; });
    add_step<Kind, Bits::low>(sums, at, step);
    for_each_sum<Height, Vecs>([&](int row, int v) { dots[row][v] = 16 * dots[row][v] + Dot::widen(sums[row][v]); });
  }
}

// A matrix's scales or its offsets, from a tile's first panel on: one for each group, times any step.
struct Factors {
  const F16* by_group;  // null if there are none
  const int8_t* steps;
  size_t group_stride;  // between the tile's panels
  size_t step_stride;

  INLINE Vec get(int v, size_t group, size_t step) const {
    constexpr int kAhead = 128;  // in bytes. These streams are too slow for the processor's own prefetcher
    const int panel = v / kVecsPerPanel;
    const int lane = v % kVecsPerPanel * kLanes;
    const F16* own = by_group + panel * group_stride + group * kPanel + lane;
    if (lane == 0) fetch((const char*)own + kAhead);
    if (!steps) return load(own);
    const int8_t* own_step = steps + panel * step_stride + step * kPanel + lane;
    if (lane == 0) fetch(own_step + kAhead);
    return load(own) * load(own_step);
  }
};

INLINE Factors factors_from(const Matrix& matrix, const uint16_t* by_group, const int8_t* steps, size_t panel,
                            int panel_step) {
  const size_t groups = groups_in(matrix) * kPanel;
  const size_t step_count = runs_in(matrix.inputs) * steps_per_run(matrix.format) * kPanel;
  return {by_group ? (const F16*)by_group + panel * groups : nullptr, steps ? steps + panel * step_count : nullptr,
          panel_step * groups, panel_step * step_count};
}

template <Format Kind, int Height, int Panels>
NO_INLINE void block_tile(const Product& p, size_t first_row, int panel, int panel_step, Prefetch prefetch) {
  constexpr int kVecs = Panels * kVecsPerPanel;
  constexpr int kWordsPerRun = code_bits(Kind);
  constexpr int kSteps = steps_per_run(Kind);
  const Matrix& matrix = p.weights;
  const int runs = runs_in(matrix.inputs);
  const int group_shift = __builtin_ctz(matrix.group / kRun);
  const Factors scales = factors_from(matrix, matrix.scales, matrix.steps, panel, panel_step);
  const Factors offsets = factors_from(matrix, matrix.offsets, matrix.offset_steps, panel, panel_step);
  Cursor at = start_of_tile(p, first_row, panel, panel_step, prefetch);

  Vec totals[Height][kVecs];
  for_each_sum<Height, kVecs>([&](int row, int v) { totals[row][v] = Vec{}; });
  NO_UNROLL for (int run = 0; run < runs; run++, at.x++, at.codes += kWordsPerRun * kWordBytes) {
    UNROLL for (int word = 0; word < kWordsPerRun; word++) prefetch_word<Height, Panels>(at);
    UNROLL for (int step = 0; step < kSteps; step++) {
      IntVec dots[Height][kVecs];
      dot_step<Kind>(dots, at, step);
      UNROLL for (int v = 0; v < kVecs; v++) {
        KEEP_LOADS_HERE();
        const Vec scale = scales.get(v, run >> group_shift, run * kSteps + step);
        UNROLL for (int row = 0; row < Height; row++)
          totals[row][v] = fma(to_floats(dots[row][v]) * at.x[row * at.x_stride].scale, scale, totals[row][v]);
        if (!may_have_offsets(Kind) || !offsets.by_group) continue;
        const Vec middle = fma(scale, splat(1 << (code_bits(Kind) - 1)), offsets.get(v, run >> group_shift, run));
        UNROLL for (int row = 0; row < Height; row++)
          totals[row][v] = fma(middle, splat(at.x[row * at.x_stride].total), totals[row][v]);
      }
    }
  }

  // A copy, because sums whose address is taken would not stay in registers.
  Vec results[Height][kVecs];
  for_each_sum<Height, kVecs>([&](int row, int v) { results[row][v] = totals[row][v]; });
  finish(p, results, first_row, panel, panel_step);
}

template <Format Kind>
void multiply_blocks(const Product& p, int first_row, int rows, Strip strip) {
  for_each_product_tile(p, first_row, rows, strip, [&](auto height, auto width, int row, int panel, Prefetch prefetch) {
    // A tile has float sums beside its integer ones, and both should stay in registers.
    constexpr bool kIsCrowded = 2 * height.value * width.value * kVecsPerPanel > kAccumulators && width.value > 1;
    constexpr int kWidth = kIsCrowded ? width.value / 2 : width.value;
    for (int done = 0; done < width.value; done += kWidth)
      block_tile<Kind, height.value, kWidth>(p, row, panel + done * strip.step, strip.step, prefetch);
  });
}

template <Format Kind>
void unpack_block_row(const Matrix& matrix, int output, float* out) {
  const size_t panel = output / kPanel;
  const int v = output % kPanel / kLanes;
  const int lane = output % kLanes;
  const Factors scales = factors_from(matrix, matrix.scales, matrix.steps, panel, 0);
  const Factors offsets = factors_from(matrix, matrix.offsets, matrix.offset_steps, panel, 0);
  const uint8_t* codes = matrix.data + panel * matrix.panel_bytes + v * sizeof(IntVec);
  const int middle = matrix.offsets ? 0 : fills_bytes(Kind) ? 128 : 1 << (code_bits(Kind) - 1);
  for (int first = 0; first < matrix.inputs; first += 4) {
    const size_t group = first / matrix.group;
    const size_t step = first * steps_per_run(Kind) / kRun;
    const float scale = scales.get(v, group, step)[lane];
    const float offset = matrix.offsets ? offsets.get(v, group, step)[lane] : 0;
    const uint32_t word = block_word<Kind>(codes + first / kRun * code_bits(Kind) * kWordBytes, first % kRun / 4)[lane];
    for (int k = 0; k < smaller(4, matrix.inputs - first); k++)
      out[first + k] = scale * (int(word >> 8 * k & 255) - middle) + offset;
  }
}

// Calls body(Count<format>) if it is one of blocks.
template <class Body>
INLINE void with_block_format(Format format, Body body) {
  if (format == Format::linear4) body(Count<int(Format::linear4)>{});
  if (format == Format::linear5) body(Count<int(Format::linear5)>{});
  if (format == Format::linear6) body(Count<int(Format::linear6)>{});
  if (format == Format::linear8) body(Count<int(Format::linear8)>{});
  if (format == Format::table4) body(Count<int(Format::table4)>{});
}

}  // namespace
}  // namespace kvchat
