// The two products of attention in 8-bit integers, for many rows and a cache of floats. That is for distant keys alone,
// which are many and weigh little each, and only in a model whose activations are rounded to 8 bits anyway.
// Rows are unsigned and columns signed. Without VNNI their norms keep a run's sums within 16 bits, as in formats.py.
#pragma once

#include "attend_floats.h"
#include "rounding.h"

namespace kvchat {
namespace {

constexpr int kQueryOffset = 64;  // makes a query's codes unsigned

// One span of a panel. A word holds four neighbouring inputs of one column.
struct BytePanel {
  IntVec words[kSpan / 4][kVecsPerPanel];
  IntVec starts[kSpan / kRun][kVecsPerPanel];  // what a run's sums start from, to cancel the rows' offset
  Vec scales[kVecsPerPanel];
};

// Rounds vector v of a panel, whose row k is source(k).
template <int RowOffset, class Source>
INLINE void round_columns(int depth, Source source, BytePanel& out, int v) {
  Vec tops = splat(1e-30f);
  Vec squared_norms = {};
  Vec poison = {};
  for (int first = 0; first < depth; first += kRun) {
    Vec squares[2] = {splat(kFewestSquares), splat(kFewestSquares)};
    UNROLL for (int word = 0; word < kRun / 4; word++)
      UNROLL for (int i = 0; i < 4; i++) {
        const Vec own = source(first + 4 * word + i);
        squares[i / 2] = fma(own, own, squares[i / 2]);
        tops = larger(tops, magnitude(own));
      }
    squared_norms = larger(squared_norms, larger(squares[0], squares[1]));
    poison += (squares[0] + squares[1]) * 0.f;
  }
  out.scales[v] = larger(tops * (1 / kMaxCode), square_root(squared_norms) * (1 / kMaxNorm)) + poison;
  const Vec inverses = 1.f / out.scales[v];
  for (int run = 0; run < depth / kRun; run++) {
    IntVec offsets = {};
    UNROLL for (int index = 0; index < kRun / 4; index++) {
      const int word = run * kRun / 4 + index;
      const auto code = [&](int k) { return (BitsVec)fma(source(k), inverses, splat(kRounder)) & 255; };
      BitsVec codes = {};
      UNROLL for (int i = 0; i < 4; i++) codes |= code(4 * word + i) << 8 * i;
      out.words[word][v] = (IntVec)codes;
      if (RowOffset) offsets = Dot::add(offsets, IntVec{} + RowOffset * 0x01010101, (IntVec)codes);
    }
    out.starts[run][v] = Dot::kWidensEachRun ? (IntVec)-(ShortBits)offsets : -offsets;
    if (!Dot::kWidensEachRun && run > 0) out.starts[0][v] += out.starts[run][v];  // the whole span is one sum
  }
}

struct UnsignedRows {
  static INLINE IntVec add(IntVec sums, IntVec right, IntVec left) { return Dot::add(sums, left, right); }
};

// out = x * panels, plus what it held if `adds`, or else each row's mean score.
template <int Height, int Panels>
NO_INLINE void byte_tile(const ByteSpan* x, const BytePanel* panels, int runs, Rows out, bool adds) {
  constexpr int kVecs = Panels * kVecsPerPanel;
  const auto panel = [&](int v) -> const BytePanel& { return panels[v / kVecsPerPanel]; };
  const auto add_run = [&](IntVec (&sums)[Height][kVecs], int run) {
    if (Dot::kWidensEachRun || run == 0)
      for_each_sum<Height, kVecs>([&](int row, int v) { sums[row][v] = panel(v).starts[run][v % kVecsPerPanel]; });
    UNROLL for (int word = 0; word < kRun / 4; word++) {
      const auto right = [&](int v) { return panel(v).words[run * kRun / 4 + word][v % kVecsPerPanel]; };
      add_word<UnsignedRows>(sums, right, x->codes + run * kRun + 4 * word, sizeof *x);
    }
  };
  sum_runs<Height, kVecs, Dot::kWidensEachRun>(runs, add_run, [&](int row, int v, Vec dots) {
    float* to = out.data + row * out.stride + v * kLanes;
    const Vec scale = panel(v).scales[v % kVecsPerPanel];
    store(to, fma(dots * scale, splat(x[row].scale), adds ? load(to) : splat(x[row].mean_score)));
  });
}

// As multiply_span(). round(panel, v, out) rounds a vector of a panel's columns.
template <class Round, class Ahead>
INLINE void multiply_bytes(const ByteSpan* x, int rows, int depth, int panels, Round round, Ahead prefetch, Rows out,
                           bool adds) {
  const auto round_panel = [&](int panel, BytePanel& to) {
    NO_UNROLL for (int v = 0; v < kVecsPerPanel; v++) round(panel, v, to);
  };
  const auto multiply = [&](auto height, auto width, int row, int panel, const BytePanel* rounded) {
    byte_tile<height.value, width.value>(x + row, rounded, depth / kRun, from_corner(out, row, panel * kPanel), adds);
  };
  for_each_prepared_tile<BytePanel>(rows, panels, round_panel, prefetch, multiply);
}

template <class T>
struct InBytes {
  // Queries are rotated in runs, as the keys will be.
  static void begin(const Workspace& w) {
    for (int first = 0; first < w.cache.padded_dim; first += kSpan)
      for (int row = 0; row < w.rows; row++) {
        const int depth = smaller(kSpan, w.cache.padded_dim - first);
        Vec q[kSpan / kLanes];
        memcpy(q, from_corner(w.q, row, first).data, depth * sizeof(float));
        Vec tops = splat(1e-30f);
        Vec squared_norms = {};
        for (Vec* run = q; run < q + depth / kLanes; run += kVecsPerRun) {
          rotate_run(run);
          Vec squares = {};
          UNROLL for (int v = 0; v < kVecsPerRun; v++) {
            squares = fma(run[v], run[v], squares);
            tops = larger(tops, magnitude(run[v]));
          }
          squared_norms = larger(squared_norms, add_by_sum(squares));
        }
        ByteSpan& out = w.byte_queries(first)[row];
        out.scale = larger(largest(tops) / (kQueryOffset - 1), __builtin_sqrtf(largest(squared_norms)) / kMaxNorm);
        write_codes((float*)q, depth, 1 / out.scale, out.codes);
        for (int d = 0; d < depth; d++) out.codes[d] += kQueryOffset;
      }
  }

  // The keys' mean is large, so it is taken off before they are rounded, and scored exactly.
  static void score(const Workspace& w, const Chunk& chunk) {
    const int dim = w.cache.padded_dim;
    float means[kMaxRotatedDim];
    for (int d = 0; d < dim; d++) {
      Vec total = {};
      UNROLL for (int b = 0; b < kBlocksPerChunk; b++)
        UNROLL for (int lane = 0; lane < kPanel; lane += kLanes)
          total += load((const T*)chunk.tiles[b] + d * kPanel + lane);
      means[d] = sum(total) / kKeysPerChunk;
    }
    for (int row = 0; row < w.rows; row++) {
      Vec total = {};
      for (int d = 0; d < dim; d += kLanes) total = fma(load(w.q.data + row * dim + d), load(means + d), total);
      w.byte_queries(0)[row].mean_score = sum(total);
    }
    for (int first = 0; first < dim; first += kSpan) {
      const int depth = smaller(kSpan, dim - first);
      const auto round = [&](int b, int v, BytePanel& out) {
        const T* keys = (const T*)chunk.tiles[b] + first * kPanel + v * kLanes;
        Vec centred[kSpan];
        for (int d = 0; d < depth; d++) centred[d] = load(keys + d * kPanel) - means[first + d];
        for (int d = 0; d < depth; d += kRun) mix_vectors<kRun>(centred + d);
        round_columns<kQueryOffset>(depth, [&](int d) { return centred[d]; }, out, v);
        out.scales[v] *= kRunRotationScale;
      };
      const ChunkAhead prefetch(w, chunk, first);
      multiply_bytes(w.byte_queries(first), w.rows, depth, kBlocksPerChunk, round, prefetch, w.scores, first > 0);
    }
  }

  static void add_values(const Workspace& w, const Chunk& chunk) {
    ByteSpan* weights = w.weights<ByteSpan>();
    round_span(w.scores, w.rows, kKeysPerChunk, weights, kMaxCode, kMaxNorm);
    const auto round = [&](int panel, int v, BytePanel& out) {
      const size_t at = (w.cache.padded_dim + panel * kPanel) * kPanel + v * kLanes;
      const auto value = [&](size_t k) { return load((const T*)chunk.tiles[k / kPanel] + at + k % kPanel * kPanel); };
      round_columns<0>(kKeysPerChunk, value, out, v);
    };
    multiply_bytes(weights, w.rows, kKeysPerChunk, w.cache.padded_dim / kPanel, round, NoAhead(), w.partial, true);
  }
};

}  // namespace
}  // namespace kvchat
