// The short convolution and the delta rule.
//
// The rule goes a token at a time, so a state does not depend on how a text was cut into passes. Its columns are
// independent: a stripe of them stays in the first-level cache for a block of tokens, and needs no horizontal sum.
#pragma once

#include "simd.h"

namespace kvchat {
namespace {

constexpr int kStripeVecs = kLanes == 4 ? 4 : 2;
constexpr int kStripe = kStripeVecs * kLanes;
static_assert(kStripe <= kWidestStripe);

// Calls finish(first, count, convolved) for each vector of these channels.
template <class Finish>
INLINE void for_each_convolved(const Stream& s, int token, int first_channel, int width, Finish finish) {
  const float* seen[kMaxKernel];
  for (int tap = 0; tap < s.kernel; tap++) seen[tap] = inputs_of(s, token + tap + 1 - s.kernel) + first_channel;
  for_each_vector(width, [&](int i, int count) {
    Vec total = {};
    const float* taps = s.taps + first_channel + i;
    for (int tap = 0; tap < s.kernel; tap++, taps += s.channels)
      total = fma(load_first(seen[tap] + i, count), load_first(taps, count), total);
    finish(i, count, total);
  });
}

NO_INLINE void convolve(const Stream& s, int token, int first_channel, int width, float* out) {
  for_each_convolved(s, token, first_channel, width, [&](int i, int count, Vec y) { store_first(out + i, y, count); });
}

// Fills whole vectors. Returns the sum of the squares.
NO_INLINE float activate(const Stream& s, int token, int first_channel, int width, float* out) {
  Vec squares = {};
  for_each_convolved(s, token, first_channel, width, [&](int i, int, Vec y) {
    const Vec activated = silu(y);
    store(out + i, activated);
    squares = fma(activated, activated, squares);
  });
  return sum(squares);
}

INLINE void activate_to_unit(const Stream& s, int token, int first_channel, int width, float length, float* out) {
  const float scale = length / __builtin_sqrtf(activate(s, token, first_channel, width, out) + 1e-6f);
  for (int i = 0; i < width; i += kLanes) store(out + i, load(out + i) * scale);
}

// A block of tokens, as the rule reads them.
struct Tokens {
  Rows queries, keys, values, results;
  float strengths[kDeltaBlock], decays[kDeltaBlock];
};

// Each token's part lies in a page of its own, so the processor does not fetch it by itself.
INLINE void fetch_inputs(const Stream& s, const DeltaHead& h, int token) {
  const float* inputs = inputs_of(s, smaller(token, s.span.replayed + s.span.tokens - 1));
  for (int i = 0; i < h.key_dim; i += kPanel) fetch(inputs + h.query + i), fetch(inputs + h.key + i);
  for (int i = 0; i < h.value_dim; i += kPanel) fetch(inputs + h.value + i), fetch(inputs + h.gate + i);
  fetch(inputs + h.strength), fetch(inputs + h.decay);
}

void prepare(const Stream& s, const DeltaHead& h, int first, int count, Tokens& block) {
  for (int t = 0; t < count; t++) {
    const int token = first + t;
    const float* inputs = inputs_of(s, token);
    fetch_inputs(s, h, token + 3);
    if (token >= s.span.replayed)
      activate_to_unit(s, token, h.query, h.key_dim, 1 / __builtin_sqrtf(h.key_dim), row_of(block.queries, t));
    activate_to_unit(s, token, h.key, h.key_dim, 1, row_of(block.keys, t));
    activate(s, token, h.value, h.value_dim, row_of(block.values, t));
    const float step = inputs[h.decay] + h.bias;
    const float log = h.rate * (step > 20 ? step : __builtin_log1pf(__builtin_expf(step)));
    block.decays[t] = log < -50 ? 0 : __builtin_expf(log);  // subnormal numbers are slow
    block.strengths[t] = 1 / (1 + __builtin_expf(-inputs[h.strength]));
  }
}

// Lines that are fetched in passing, one for each row of a stripe.
struct Ahead {
  const float* next;
  const float* end;

  INLINE void fetch_one() {
    if (next >= end) return;
    __builtin_prefetch(next, 0, 2);
    next += kPanel;
  }
};

// One sweep for each token: S = decay * S + k u^T, and at once S^T q and the next token's S^T k.
template <bool kHasResults>
NO_INLINE void advance(Vec* stripe, int key_dim, const Tokens& block, int count, int column, Ahead& ahead_) {
  Ahead ahead = ahead_;
  Vec recalled[kStripeVecs] = {};
  for (int i = 0; i < key_dim; i++)
    UNROLL for (int v = 0; v < kStripeVecs; v++)
      recalled[v] = fma(stripe[i * kStripeVecs + v], splat(block.keys.data[i]), recalled[v]);

  for (int t = 0; t < count; t++) {
    const float* query = row_of(block.queries, t);
    const float* key = row_of(block.keys, t);
    const float* next_key = row_of(block.keys, smaller(t + 1, count - 1));
    const Vec decay = splat(block.decays[t]);
    Vec change[kStripeVecs], result[kStripeVecs] = {};
    UNROLL for (int v = 0; v < kStripeVecs; v++) {
      change[v] = fma(-decay, recalled[v], load(row_of(block.values, t) + column + v * kLanes)) * block.strengths[t];
      recalled[v] = Vec{};
    }
    for (int i = 0; i < key_dim; i++) {
      ahead.fetch_one();
      UNROLL for (int v = 0; v < kStripeVecs; v++) {
        const Vec cell = fma(splat(key[i]), change[v], stripe[i * kStripeVecs + v] * decay);
        stripe[i * kStripeVecs + v] = cell;
        recalled[v] = fma(cell, splat(next_key[i]), recalled[v]);
        if (kHasResults) result[v] = fma(cell, splat(query[i]), result[v]);
      }
    }
    if (kHasResults) memcpy(row_of(block.results, t) + column, result, sizeof result);
  }
  ahead_ = ahead;
}

// Calls move(a vector of the stripes, its place in the state, its lanes), in the state's order.
template <class Move>
INLINE void for_each_cell(const DeltaHead& h, Vec* stripes, Move move) {
  for (int i = 0; i < h.key_dim; i++)
    for_each_vector(h.value_dim, [&](int column, int count) {
      Vec* row = stripes + (column / kStripe * h.key_dim + i) * kStripeVecs;
      move(row[column % kStripe / kLanes], h.state + i * h.value_dim + column, count);
    });
}

INLINE void write_gated_norm(const DeltaHead& h, const float* result, const float* gates, float* out) {
  Vec squares = {};
  for (int i = 0; i < h.value_dim; i += kLanes) squares = fma(load(result + i), load(result + i), squares);
  const float scale = 1 / __builtin_sqrtf(sum(squares) / h.value_dim + h.eps);
  for_each_vector(h.value_dim, [&](int i, int count) {
    const Vec normed = load(result + i) * scale * load_first(h.norm + i, count);
    store_first(out + i, normed * silu(load_first(gates + i, count)), count);
  });
}

NO_INLINE void delta_rule(const Stream& s, const DeltaHead& h, float* scratch) {
  const size_t keys = (h.key_dim + kPanel - 1) / kPanel * kPanel;
  const size_t values = (h.value_dim + kWidestStripe - 1) / kWidestStripe * kWidestStripe;
  const auto take = [&](size_t rows, size_t width) { return Rows{(scratch += rows * width) - rows * width, width}; };
  Vec* stripes = (Vec*)take(keys, values).data;
  Tokens block{take(kDeltaBlock, keys), take(kDeltaBlock, keys), take(kDeltaBlock, values), take(kDeltaBlock, values),
               {}, {}};
  if (h.value_dim % kStripe) memset(stripes, 0, (scratch - (float*)stripes) * sizeof(float));
  for_each_cell(h, stripes, [&](Vec& cell, size_t at, int count) { cell = load_first(s.source + at, count); });
  const size_t size = h.key_dim * h.value_dim;
  Ahead next_head{s.source + h.state + size, s.source + h.state + 2 * size};

  const StateSpan& span = s.span;
  for (int first = 0, stop; first < span.replayed + span.tokens; first = stop) {
    const bool is_new = first >= span.replayed;
    stop = smaller(first + kDeltaBlock, is_new ? span.replayed + span.tokens : span.replayed);
    if (first < span.settled) stop = smaller(stop, span.settled);
    prepare(s, h, first, stop - first, block);
    for (int column = 0; column < h.value_dim; column += kStripe) {
      Vec* stripe = stripes + column / kLanes * h.key_dim;
      (is_new ? advance<true> : advance<false>)(stripe, h.key_dim, block, stop - first, column, next_head);
    }
    for (int token = first; is_new && token < stop; token++) {
      const float* result = row_of(block.results, token - first);
      write_gated_norm(h, result, inputs_of(s, token) + h.gate, row_of(h.out, token - span.replayed));
    }
    if (stop == span.settled)
      for_each_cell(h, stripes, [&](Vec& cell, size_t at, int count) { store_first(s.target + at, cell, count); });
  }
}

}  // namespace
}  // namespace kvchat
