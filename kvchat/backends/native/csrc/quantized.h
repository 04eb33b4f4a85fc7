// Products with q8 and q4 weights (formats.py). Activations are rounded to 8 bits, in the same groups.
#pragma once

#include "dot.h"
#include "epilogue.h"

namespace kvchat {
namespace {

void quantize_row(const float* x, int width, CodeGroup* out) {
  for (int first = 0; first < width; first += kGroup, out++) {
    float last[kGroup];
    const float* values = x + first;
    if (width - first < kGroup) {
      memset(last, 0, sizeof last);
      values = (const float*)memcpy(last, values, (width - first) * sizeof(float));
    }
    Vec tops = {}, poison = {};
    UNROLL for (int i = 0; i < kGroup; i += kLanes) {
      tops = larger(tops, (Vec)((IntVec)load(values + i) & 0x7fffffff));
      poison += load(values + i) * 0.f;  // NaN must not be lost with the codes
    }
    const float top = largest(tops), inverse = top > 1e-30f ? 127 / top : 0;
    int8_t codes[kGroup];
    int32_t total = 0;
    for (int i = 0; i < kGroup; i++) {
      narrow(values[i] * inverse, codes + i);
      total += codes[i];
    }
    int live_pairs = 0;
    for (int i = 0; i < kGroup; i += 2) live_pairs += read<int16_t>(codes + i) != 0;
    const int lost = (live_pairs * 13 + 16) / 32;  // about 3.25 / 8 each, shared between two 16-bit sums
    out->lost_to_shifts = lost / 2 << 16 | (lost + 1) / 2;
    memcpy(out->codes, codes, kGroup);
    out->scale = top / 127 + sum(poison);
    out->zero_weight = total / -16.f;
  }
}

template <bool kFourBits, int Height, int Panels>
__attribute__((noinline)) void quantized_tile(const Product& p, size_t row, int panel, ptrdiff_t ahead) {
  constexpr int kVecs = Panels * kVecsPerPanel, kWords = kFourBits ? 4 : 8, kWordBytes = 4 * kPanel;
  const Matrix& m = p.weights;
  const size_t groups = (m.inputs + kGroup - 1) / kGroup;
  const uint8_t* codes = m.data + panel * m.panel_bytes;
  const CodeGroup* x = p.x_codes + row * groups;
  Tile<Height, Panels> tile;
  tile.clear();

  for (size_t group = 0; group < groups; group++, x++) {
    const bool near_end = (groups - group) * kWords * kWordBytes <= size_t(ahead);
    const ptrdiff_t fetch = ahead + (near_end ? (Panels - 1) * m.panel_bytes : 0);
    DotSums sums[Height][kVecs];
    UNROLL for (int r = 0; r < Height; r++)
      UNROLL for (int v = 0; v < kVecs; v++) sums[r][v] = kFourBits ? UnsignedDot::start(x[r * groups]) : SignedDot::start(x[r * groups]);

    NO_UNROLL for (int word = 0; word < kWords; word++, codes += kWordBytes) {
      UNROLL for (int i = 0; i < Panels; i++) __builtin_prefetch(codes + i * m.panel_bytes + fetch);
      UNROLL for (int half = 0; half < 1 + kFourBits; half++) {
        IntVec weights[kVecs];
        UNROLL for (int v = 0; v < kVecs; v++) {
          weights[v] = read<IntVec>(codes + v / kVecsPerPanel * m.panel_bytes + v % kVecsPerPanel * sizeof(IntVec));
          if (kFourBits) weights[v] = weights[v] >> 4 * half & 0x0f0f0f0f;
        }
        UNROLL for (int r = 0; r < Height; r++) {
          const IntVec four = broadcast_codes(x[r * groups].codes + 16 * half + 4 * word);
          UNROLL for (int v = 0; v < kVecs; v++) {
            sums[r][v] = kFourBits ? UnsignedDot::add(sums[r][v], weights[v], four) : SignedDot::add(sums[r][v], weights[v], four);
            KEEP_IN_REGISTER(sums[r][v]);
          }
        }
      }
    }

    UNROLL for (int v = 0; v < kVecs; v++) {
      const size_t at = ((panel + v / kVecsPerPanel) * groups + group) * kPanel + v % kVecsPerPanel * kLanes;
      if (v % kVecsPerPanel == 0) {
        __builtin_prefetch(m.scales + at + Panels * groups * kPanel);
        if (kFourBits) __builtin_prefetch(m.zeros + at + Panels * groups * kPanel);
      }
      const Vec scales = load((const F16*)m.scales + at), zeros = kFourBits ? load(m.zeros + at) : Vec{};
      UNROLL for (int r = 0; r < Height; r++) {
        const CodeGroup& own = x[r * groups];
        const Vec dot = kFourBits ? fma(zeros, splat(own.zero_weight), UnsignedDot::finish(sums[r][v]))
                                  : SignedDot::finish(sums[r][v]);
        tile.sums[r][v] = fma(dot, scales * own.scale, tile.sums[r][v]);
      }
    }
  }
  finish(tile, p, row, panel);
}

template <bool kFourBits>
void multiply_quantized(const Product& p, int first_row, int rows, int first_panel, int panels) {
  for_each_tile<kIntegerRows>(rows, panels, [&](auto height, auto width, int row, int panel) {
    quantized_tile<kFourBits, height.value, width.value>(p, first_row + row, first_panel + panel,
                                                         prefetch_distance(p.weights, row, width.value));
  });
}

void unpack_quantized_row(const Matrix& m, int row, float* out) {
  const size_t groups = (m.inputs + kGroup - 1) / kGroup, panel = row / kPanel, lane = row % kPanel;
  const auto byte = [&](int index) { return m.data[panel * m.panel_bytes + (index / 4 * kPanel + lane) * 4 + index % 4]; };
  for (int k = 0; k < m.inputs; k++) {
    const size_t at = (panel * groups + k / kGroup) * kPanel;
    const float scale = load((const F16*)m.scales + at + lane / kLanes * kLanes)[lane % kLanes];
    if (m.format == Format::q8) out[k] = scale * int8_t(byte(k));
    else out[k] = scale * ((byte(k / kGroup * 16 + k % 16) >> k % kGroup / 16 * 4 & 15) - m.zeros[at + lane] / 16.f);
  }
}

}  // namespace
}  // namespace kvchat
