// Products with GGUF's blocks (formats.py). One kernel serves all types: they differ only in the width of a code,
// and in which factors they have. Each run of activations has its own scale.
#pragma once

#include "grids.h"

namespace kvchat {
namespace {

// The words that a tile reads for a run. Points of a grid have become codes of four bits by then.
constexpr int tile_words(Format format) { return has_codebook(format) ? 4 : code_bits(format); }

// Codes 4 * word to 4 * word + 3 of a run, each in a byte. `run` is where a vector's outputs have their first word.
template <Format Kind>
INLINE IntVec block_word(const uint8_t* run, int word, const uint8_t* levels) {
  constexpr int kLowBits = tile_words(Kind) < 4 ? 2 : 4;
  constexpr int kHighBits = tile_words(Kind) - kLowBits;
  const auto stored = [&](int index) { return read<BitsVec>(run + index * kWordBytes); };
  if constexpr (Kind == Format::linear8) return (IntVec)stored(word);
  const BitsVec low = (stored(word % kLowBits) >> word / kLowBits * kLowBits) & 0x01010101u * ((1 << kLowBits) - 1);
  if constexpr (has_codebook(Kind)) return look_up(levels, (IntVec)low);
  if constexpr (kHighBits == 0) return (IntVec)low;
  const int shift = word * kHighBits % 8;
  const BitsVec high = stored(kLowBits + word * kHighBits / 8);
  const BitsVec moved = shift < kLowBits ? high << (kLowBits - shift) : high >> (shift - kLowBits);
  return (IntVec)(low | (moved & 0x01010101u * ((1 << kHighBits) - 1) << kLowBits));
}

// Which bits of its codes a pass over a run multiplies.
enum class Bits { all, high, low };

// Adds the products of the inputs that share a step to the sums.
template <Format Kind, Bits Which, int Height, int Vecs>
INLINE void add_step(IntVec (&sums)[Height][Vecs], const Cursor& at, int step, const uint8_t* levels) {
  constexpr int kWords = kRun / 4 / steps_per_run(Kind);
  UNROLL for (int index = 0; index < kWords; index++) {
    const int word = step * kWords + index;
    add_word(sums, at, 4 * word, [&](const uint8_t* run) {
      const IntVec codes = block_word<Kind>(run, word, levels);
      if (Which == Bits::all) return fills_bytes(Kind) ? Dot::q8_weights(codes) : codes;
      return (Which == Bits::high ? codes >> 4 : codes) & 0x0f0f0f0f;
    });
  }
}

// The dot products of the inputs that share a step, with codes that count from the middle of their range.
template <Format Kind, int Height, int Vecs>
INLINE void dot_step(IntVec (&dots)[Height][Vecs], const Cursor& at, int step, const uint8_t* levels) {
  // Whole bytes would overflow 16-bit sums, so there their two halves take turns.
  constexpr bool kTakesTurns = fills_bytes(Kind) && Dot::kWidensEachRun;
  IntVec sums[Height][Vecs];
  UNROLL for (int row = 0; row < Height; row++) {
    const Run& x = at.x[row * at.x_stride];
    const IntVec start = Kind == Format::linear2 ? IntVec{} : broadcast_word(step ? &x.second_start : &x.start);
    UNROLL for (int v = 0; v < Vecs; v++) sums[row][v] = start;
  }
  add_step<Kind, kTakesTurns ? Bits::high : Bits::all>(sums, at, step, levels);
  for_each_sum<Height, Vecs>([&](int row, int v) { dots[row][v] = Dot::widen(sums[row][v]); });
  if constexpr (kTakesTurns) {
    for_each_sum<Height, Vecs>([&](int row, int v) { sums[row][v] = IntVec{}; });
    add_step<Kind, Bits::low>(sums, at, step, levels);
    for_each_sum<Height, Vecs>([&](int row, int v) { dots[row][v] = 16 * dots[row][v] + Dot::widen(sums[row][v]); });
  }
}

// A matrix's scales or its offsets, from a tile's first panel on: one for each group, times any step.
template <Format Kind, bool AreOffsets>
struct Factors {
  const F16* by_group;  // null if there are none
  const int8_t* steps;
  size_t group_stride;  // between the tile's panels
  size_t step_stride;

  INLINE Factors(const Matrix& matrix, size_t panel, int panel_step) {
    const size_t groups = groups_in(matrix) * kPanel;
    const size_t step_count = runs_in(matrix.inputs) * steps_per_run(Kind) * kPanel;
    by_group = (const F16*)(AreOffsets ? matrix.offsets : matrix.scales);
    steps = AreOffsets && Kind != Format::linear2 ? matrix.offset_steps : matrix.steps;
    if (by_group) by_group += panel * groups;
    if (steps) steps += panel * step_count;
    group_stride = panel_step * groups;
    step_stride = panel_step * step_count;
  }

  INLINE Vec get(int v, size_t group, size_t step) const {
    constexpr int kAhead = 128;  // in bytes. These streams are too slow for the processor's own prefetcher
    const int panel = v / kVecsPerPanel;
    const int lane = v % kVecsPerPanel * kLanes;
    const F16* own = by_group + panel * group_stride + group * kPanel + lane;
    if (lane == 0) fetch((const char*)own + kAhead);
    if (!steps) return Kind == Format::mxfp4 ? load((const BF16*)own) : load(own);
    const int8_t* own_step = steps + panel * step_stride + step * kPanel + lane;
    if (lane == 0) fetch(own_step + kAhead);
    if (has_grid(Kind)) return load(own) * to_floats((load_bytes(own_step) & 15) * 2 + 1);
    if (Kind != Format::linear2) return load(own) * load(own_step);
    return load(own) * to_floats(AreOffsets ? load_bytes(own_step) >> 4 : load_bytes(own_step) & 15);
  }
};

template <Format Kind, int Height, int Panels>
NO_INLINE void block_tile(const Product& p, Cursor at, size_t first_row, int panel, int panel_step) {
  constexpr int kVecs = Panels * kVecsPerPanel;
  constexpr int kWordsPerRun = tile_words(Kind);
  constexpr int kSteps = steps_per_run(Kind);
  const Matrix& matrix = p.weights;
  const int runs = runs_in(matrix.inputs);
  const int group_shift = __builtin_ctz(matrix.group / kRun);
  const Factors<Kind, false> scales(matrix, panel, panel_step);
  const Factors<Kind, true> offsets(matrix, panel, panel_step);

  Vec totals[Height][kVecs];
  for_each_sum<Height, kVecs>([&](int row, int v) { totals[row][v] = Vec{}; });
  NO_UNROLL for (int run = 0; run < runs; run++, at.x++, at.codes += kWordsPerRun * kWordBytes) {
    UNROLL for (int word = 0; word < kWordsPerRun; word++) prefetch_word<Height, Panels>(at);
    UNROLL for (int step = 0; step < kSteps; step++) {
      IntVec dots[Height][kVecs];
      dot_step<Kind>(dots, at, step, matrix.levels);
      UNROLL for (int v = 0; v < kVecs; v++) {
        KEEP_LOADS_HERE();
        const Vec scale = scales.get(v, run >> group_shift, run * kSteps + step);
        UNROLL for (int row = 0; row < Height; row++)
          totals[row][v] = fma(to_floats(dots[row][v]) * at.x[row * at.x_stride].scale, scale, totals[row][v]);
        if (!may_have_offsets(Kind) || !offsets.by_group) continue;
        Vec middle = offsets.get(v, run >> group_shift, run * kSteps + step);
        if (Kind != Format::linear2) middle = fma(scale, splat(middle_level(Kind)), middle);
        UNROLL for (int row = 0; row < Height; row++) {
          const Run& x = at.x[row * at.x_stride];
          totals[row][v] = fma(middle, splat(step + 1 < kSteps ? x.first_total : x.total), totals[row][v]);
        }
      }
    }
  }

  // A copy, because sums whose address is taken would not stay in registers.
  Vec results[Height][kVecs];
  for_each_sum<Height, kVecs>([&](int row, int v) { results[row][v] = totals[row][v] * matrix.unit; });
  finish(p, results, first_row, panel, panel_step);
}

// The format whose tiles serve this one.
constexpr Format tile_format(Format format) {
  if (has_grid(format)) return steps_per_run(format) == 2 ? Format::iq2_xs : Format::iq2_xxs;
  return format;
}

// With a grid, the strip's points first become codes in `scratch`, once for all rows.
template <Format Kind>
void multiply_blocks(const Product& p, int first_row, int rows, Strip strip, uint8_t* scratch) {
  const size_t expanded_bytes = product_scratch(Kind, p.weights.inputs) / kMaxStrip;
  if constexpr (has_grid(Kind))
    for (int index = 0, runs = runs_in(p.weights.inputs); index < strip.panels; index++)
      expand_runs<Kind>(p.weights, panel_of(strip, index), 0, runs, scratch + index * expanded_bytes);
  for_each_product_tile(p, first_row, rows, strip, [&](auto height, auto width, int row, int panel, Prefetch prefetch) {
    // A tile has float sums beside its integer ones, and both should stay in registers.
    constexpr bool kIsCrowded = 2 * height.value * width.value * kVecsPerPanel > kAccumulators && width.value > 1;
    constexpr int kWidth = kIsCrowded ? width.value / 2 : width.value;
    for (int done = 0; done < width.value; done += kWidth, panel += kWidth * strip.step) {
      Cursor at = start_of_tile(p, row, panel, strip.step, prefetch);
      if (has_grid(Kind)) {
        at.prefetched = at.codes = scratch + (panel - strip.first_panel) / strip.step * expanded_bytes;
        at.codes_stride = expanded_bytes;
      }
      block_tile<tile_format(Kind), height.value, kWidth>(p, at, row, panel, strip.step);
    }
  });
}

template <Format Kind>
void unpack_block_row(const Matrix& matrix, int output, float* out) {
  const size_t panel = output / kPanel;
  const int v = output % kPanel / kLanes;
  const int lane = output % kLanes;
  const Factors<tile_format(Kind), false> scales(matrix, panel, 0);
  const Factors<tile_format(Kind), true> offsets(matrix, panel, 0);
  const int middle = matrix.offsets ? 0 : middle_level(Kind);
  uint8_t expanded[4 * kWordBytes];
  for (int first = 0; first < matrix.inputs; first += 4) {
    const uint8_t* run = matrix.data + panel * matrix.panel_bytes + first / kRun * code_bits(Kind) * kWordBytes;
    if constexpr (has_grid(Kind)) {
      if (first % kRun == 0) expand_runs<Kind>(matrix, panel, first / kRun, 1, expanded);
      run = expanded;
    }
    const size_t group = first / matrix.group;
    const size_t step = first * steps_per_run(Kind) / kRun;
    const float scale = scales.get(v, group, step)[lane] * matrix.unit;
    const float offset = matrix.offsets ? offsets.get(v, group, step)[lane] : 0;
    const uint32_t word = block_word<Kind>(run + v * sizeof(IntVec), first % kRun / 4, matrix.levels)[lane];
    for (int k = 0; k < smaller(4, matrix.inputs - first); k++)
      out[first + k] = scale * (int(word >> 8 * k & 255) - middle) + offset;
  }
}

// Calls body(Count<format>) if it is one of blocks.
template <int Kind = int(Format::linear2), class Body>
INLINE void with_block_format(Format format, Body body) {
  if (format == Format(Kind)) body(Count<Kind>{});
  if constexpr (Format(Kind) != Format::iq3_s) with_block_format<Kind + 1>(format, body);
}

}  // namespace
}  // namespace kvchat
