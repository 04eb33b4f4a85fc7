// Turns the points of a grid and their signs (formats.py) into codes of four bits, which blocks.h multiplies.
//
// A point is looked up as 16 bits, so that a grid fits a few vectors. Its weights 0, 2, 1 and 3 have a nibble each.
// If it has eight, the last four lie two bits above the first.
#pragma once

#include "quantized.h"

namespace kvchat {
namespace {

// From the two points in each word, the nibbles of one as the low halves of four bytes, and the other's as the high.
INLINE BitsVec interleave_points(BitsVec two) {
  const BitsVec differing = (two ^ two >> 12) & 0xf0f0;
  return two ^ (differing | differing << 12);
}

// `out` gets four words for each run of the panel.
template <Format Kind>
NO_INLINE void expand_runs(const Matrix& matrix, size_t panel, size_t first_run, int runs, uint8_t* out) {
  constexpr int kPointWords = code_bits(Kind) - 1;
  constexpr int kPairs = 2 * kPointWords;  // a point from each half of a run
  constexpr int kHighBits = 4 / kPairs;
  constexpr int kSteps = steps_per_run(Kind);
  constexpr int kRunWords = code_bits(Kind);
  constexpr int kAhead = 2048;
  // A copy, which is aligned and can stay in registers.
  alignas(64) uint16_t grid[grid_points(Kind) + 1];
  memcpy(grid, matrix.grid, grid_points(Kind) * sizeof *grid);
  grid[grid_points(Kind)] = 0;
  const uint8_t* stored = matrix.data + panel * matrix.panel_bytes + first_run * kRunWords * kWordBytes;
  const int8_t* steps = matrix.steps + (panel * runs_in(matrix.inputs) + first_run) * kSteps * kPanel;
  for (; runs--; stored += kRunWords * kWordBytes, steps += kSteps * kPanel, out += 4 * kWordBytes) {
    UNROLL for (int word = 0; word < kRunWords; word++) fetch(stored + word * kWordBytes + kAhead);
    fetch(steps + kAhead / 4);
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      const auto word_of = [&](int word) { return read<BitsVec>(stored + word * kWordBytes + 4 * lane); };
      const BitsVec first = word_of(0);
      const BitsVec second = word_of(1);
      // Two points from each half of the run, in each of these.
      const BitsVec lows[] = {kPairs == 2 ? first : (first & 0xffff) | second << 16,
                              first >> 16 | (second & 0xffff0000)};
      const BitsVec signs = word_of(kPointWords);
      const IntVec highs = kSteps == 1 ? IntVec{} : load_bytes(steps + lane) | load_bytes(steps + kPanel + lane) << 16;
      UNROLL for (int pair = 0; pair < kPairs; pair++) {
        const BitsVec low = lows[pair / 2] >> pair % 2 * 8 & 0x00ff00ff;
        const BitsVec high = (BitsVec)highs << (4 - pair * kHighBits) & 0x10001u * (grid_points(Kind) - 256);
        const BitsVec both = interleave_points(look_up_halves<grid_points(Kind)>(grid, low | high));
        UNROLL for (int word = pair * 4 / kPairs; word < (pair + 1) * 4 / kPairs; word++) {
          const BitsVec sizes = kPointWords == 1 ? both >> word % 2 * 2 & 0x33333333 : both;
          write(out + word * kWordBytes + 4 * lane, sizes | (signs << (3 - word) & 0x88888888));
        }
      }
    }
  }
}

}  // namespace
}  // namespace kvchat
