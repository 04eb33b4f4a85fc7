// Products of floats in 16-bit integers, of which an instruction multiplies twice as many. Each side is scaled, a span
// at a time, to a fixed norm. The two norms multiply to less than 2^31, so by Cauchy-Schwarz no sum overflows.
#pragma once

#include "dot.h"
#include "tile.h"

namespace kvchat {
namespace {

// Rounding adds at most 6 to each. A column's norm also bounds its codes, which spares a search for the largest.
constexpr float kRowNorm = 65500;
constexpr float kColumnNorm = 32760;
constexpr float kMaxShort = 32767;
constexpr float kFewestSquares = 1e-32f;  // keeps a scale above zero, and the sums clear of subnormal numbers

// One span of a panel. A word holds two neighbouring inputs of one column.
struct SpanPanel {
  IntVec words[kSpan / 2][kVecsPerPanel];
  Vec scales[kVecsPerPanel];
};

// One span of each row. `count` is a multiple of kPanel. A value that is not finite lives on in the scale.
template <class AnySpan>
INLINE void round_span(Rows x, int rows, int count, AnySpan* out, float top_code = kMaxShort,
                       float top_norm = kRowNorm) {
  for (int row = 0; row < rows; row++) {
    Vec squares[2] = {splat(kFewestSquares)};
    Vec tops = {};
    for (int first = 0; first < count; first += kPanel)
      UNROLL for (int v = 0; v < kVecsPerPanel; v++) {
        const Vec own = load(x.data + row * x.stride + first + v * kLanes);
        squares[v % 2] = fma(own, own, squares[v % 2]);
        tops = larger(tops, magnitude(own));
      }
    const float norm = __builtin_sqrtf(sum(squares[0] + squares[1]));
    out[row].scale = larger(largest(tops) * (1 / top_code), norm * (1 / top_norm));
  }
  // In a loop of its own, so that no row waits for its scale.
  for (int row = 0; row < rows; row++) write_codes(x.data + row * x.stride, count, 1 / out[row].scale, out[row].codes);
}

void round_spans(Rows x, int rows, int width, Span* out, size_t stride) {
  for (int first = 0; first < width; first += kSpan, out += stride) {
    const int count = smaller(kSpan, width - first);
    if (count % kPanel == 0) round_span(from_corner(x, 0, first), rows, count, out);
    else for (int row = 0; row < rows; row++) {
      float padded[kSpan] = {};
      memcpy(padded, from_corner(x, row, first).data, count * sizeof(float));
      round_span({padded, 0}, 1, kSpan, out + row);
    }
  }
}

// row_of(k) points at the panel's row k.
template <class T, class RowOf>
INLINE void round_panel(int depth, RowOf row_of, SpanPanel& out) {
  const auto source = [&](int k, int v) { return load(row_of(k) + v * kLanes); };
  const auto for_each_pair = [&](auto body) {
    for (int k = 0; k + 1 < depth; k += 2)
      UNROLL for (int v = 0; v < kVecsPerPanel; v++) body(k / 2, v, source(k, v), source(k + 1, v));
    if (depth % 2)
      UNROLL for (int v = 0; v < kVecsPerPanel; v++) body(depth / 2, v, source(depth - 1, v), Vec{});
  };
  Vec squares[2][kVecsPerPanel] = {};
  UNROLL for (int v = 0; v < kVecsPerPanel; v++) squares[0][v] = squares[1][v] = splat(kFewestSquares);
  for_each_pair([&](int, int v, Vec even, Vec odd) {
    squares[0][v] = fma(even, even, squares[0][v]);
    squares[1][v] = fma(odd, odd, squares[1][v]);
  });
  Vec inverses[kVecsPerPanel];
  UNROLL for (int v = 0; v < kVecsPerPanel; v++) {
    const Vec least = square_root(squares[0][v] + squares[1][v]) * (1 / kColumnNorm);
    const Vec power_of_two = 2 * power_of_two_below(least) + least * 0.f;
    out.scales[v] = __is_same(T, BF16) ? power_of_two : least;  // with that, most bfloat16s are integers already
    inverses[v] = 1.f / out.scales[v];
  }
  for_each_pair([&](int word, int v, Vec even, Vec odd) {
    out.words[word][v] = PairDot::pair(fma(even, inverses[v], splat(kRounder)), fma(odd, inverses[v], splat(kRounder)));
  });
}

// out = x * panels, plus what it held if `adds`.
template <int Height, int Panels>
NO_INLINE void span_tile(const Span* x, const SpanPanel* panels, int depth, Rows out, bool adds) {
  constexpr int kVecs = Panels * kVecsPerPanel;
  IntVec sums[Height][kVecs];
  for_each_sum<Height, kVecs>([&](int row, int v) { sums[row][v] = IntVec{}; });
  const ptrdiff_t words = (depth + 1) / 2;
  ptrdiff_t word = 0;
  do {
    const auto right = [&](int v) { return panels[v / kVecsPerPanel].words[word][v % kVecsPerPanel]; };
    add_word<PairDot>(sums, right, x->codes + 2 * word, sizeof(Span));
  } while (++word < words);
  for_each_sum<Height, kVecs>([&](int row, int v) {
    float* to = out.data + row * out.stride + v * kLanes;
    const Vec y = to_floats(sums[row][v]) * panels[v / kVecsPerPanel].scales[v % kVecsPerPanel];
    store(to, fma(y, splat(x[row].scale), adds ? load(to) : Vec{}));
  });
}

// Multiplies one span of each row by some panels. rows_of(panel) is as round_panel() takes it.
template <class T, class RowsOf, class Ahead>
INLINE void multiply_span(const Span* x, int rows, int depth, int panels, RowsOf rows_of, Ahead prefetch, Rows out,
                          bool adds) {
  const auto round = [&](int panel, SpanPanel& to) { round_panel<T>(depth, rows_of(panel), to); };
  const auto multiply = [&](auto height, auto width, int row, int panel, const SpanPanel* rounded) {
    span_tile<height.value, width.value>(x + row, rounded, depth, from_corner(out, row, panel * kPanel), adds);
  };
  for_each_prepared_tile<SpanPanel>(rows, panels, round, prefetch, multiply);
}

}  // namespace
}  // namespace kvchat
