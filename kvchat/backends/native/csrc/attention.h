// Tiled attention with an online softmax. Each key and value is read once for a whole query group.
#pragma once

#include "attend_bytes.h"
#include "attend_codes.h"

namespace kvchat {
namespace {

constexpr float kHidden = -__builtin_inff();

// A block's tile. Past the last block come those of the next head.
INLINE const uint8_t* upcoming_tile(const Attention& a, int block) {
  if (block < a.block_count) return keys_of<uint8_t>(a.cache, a.blocks[block].tile);
  const Block wrapped = a.blocks[smaller(block - a.block_count, a.block_count - 1)];
  return keys_of<uint8_t>(a.cache, wrapped.tile) + tile_bytes(a.cache.format, a.cache.padded_dim);
}

// Calls body(row, the slots that it sees) for a masked block.
template <class Body>
INLINE void for_each_mask(const Attention& a, int block, Body body) {
  const uint16_t* column = a.mask + (block - a.first_masked);
  for (int query = 0; query < a.queries; query++)
    for (int head = 0; head < a.group; head++)
      body(query * a.group + head, column[head * a.mask_head_stride + query * a.mask_query_stride]);
}

INLINE Chunk chunk_from(const Attention& a, int first) {
  Chunk chunk{a.blocks + first, smaller(kBlocksPerChunk, a.end - first), {}, {}, {}};
  for (int b = 0; b < kBlocksPerChunk; b++) {
    chunk.tiles[b] = keys_of<uint8_t>(a.cache, chunk.blocks[smaller(b, chunk.count - 1)].tile);
    chunk.upcoming[b] = upcoming_tile(a, first + chunk.count + b);
  }
  for (int b = 0; b < chunk.count; b++) {
    if (first + b < a.first_masked) chunk.seen[b] = ((1u << chunk.blocks[b].count) - 1) << chunk.blocks[b].first;
    else for_each_mask(a, first + b, [&](int, unsigned visible) { chunk.seen[b] |= visible; });
  }
  return chunk;
}

void hide_masked(const Attention& a, const Workspace& w, const Chunk& chunk, int first) {
  for (int b = 0; b < chunk.count; b++) {
    const auto hide = [&](int row, unsigned visible) {
      float* at = from_corner(w.scores, row, b * kPanel).data;
      UNROLL for (int lane = 0; lane < kPanel; lane += kLanes)
        store(at + lane, select(lanes_of(visible >> lane), load(at + lane), splat(kHidden)));
    };
    if (first + b >= a.first_masked) for_each_mask(a, first + b, hide);
    else if (chunk.blocks[b].count < kPanel) for (int row = 0; row < w.rows; row++) hide(row, chunk.seen[b]);
  }
}

// Turns the scores into weights, and rescales what each row has summed so far to its new top score.
INLINE void softmax_chunk(const Workspace& w, int keys) {
  const int dim = w.cache.padded_dim;
  for (int row = 0; row < w.rows; row++) {
    const float* scores = w.scores.data + row * kKeysPerChunk;
    float* partial = w.partial.data + row * w.partial.stride;
    float &top = partial[dim], &total = partial[dim + 1];
    Vec tops = splat(top);
    for (int first = 0; first < keys; first += kPanel)
      UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) tops = larger(load(scores + first + lane), tops);
    const float new_top = largest(tops);
    if (new_top == top) continue;
    const Vec shrink = exp2_negative(splat(top - new_top));
    for (int d = 0; d < dim; d += kLanes) store(partial + d, load(partial + d) * shrink);
    total *= shrink[0];
    top = new_top;
  }
  // In a loop of its own, so that no row waits for its top score.
  for (int row = 0; row < w.rows; row++) {
    float* scores = w.scores.data + row * kKeysPerChunk;
    float* partial = w.partial.data + row * w.partial.stride;
    const float top = partial[dim];
    Vec totals = {};
    for (int first = 0; first < keys; first += kPanel)
      UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
        const Vec weights = exp2_negative(load(scores + first + lane) - top);
        store(scores + first + lane, weights);
        totals += weights;
      }
    partial[dim + 1] += sum(totals);
  }
}

// Whether a chunk is whole, and holds neither the first keys nor the latest, which get most of the weight.
INLINE bool is_distant(const Attention& a, const Chunk& chunk, int first) {
  bool is_whole = first > 0 && first + kBlocksPerChunk + kLatestBlocks <= a.first_masked;
  for (unsigned seen : chunk.seen) is_whole &= seen == (1u << kPanel) - 1;
  return is_whole;
}

template <class Products>
INLINE void attend_to_chunk(const Attention& a, const Workspace& w, const Chunk& chunk, int first) {
  Products::score(w, chunk);
  hide_masked(a, w, chunk, first);
  softmax_chunk(w, chunk.count * kPanel);
  Products::add_values(w, chunk);
}

// A weight is known only once its row's total is, so these keys are scored a second time.
template <class Products>
void weigh(const Attention& a, const Workspace& w) {
  for (int first = a.first_weighed; first < a.stop_weighed; first += kBlocksPerChunk) {
    const Chunk chunk = chunk_from(a, first);
    float* greatest = a.greatest + (first - a.first_weighed) * kPanel;
    for (int key = 0; key < kKeysPerChunk; key += kLanes) store(greatest + key, splat(kHidden));
    Products::score(w, chunk);
    for (int row = 0; row < w.rows; row++) {
      const float* scores = w.scores.data + row * kKeysPerChunk;
      float* summary = from_corner(w.partial, row, w.cache.padded_dim).data;
      if (first == a.first_weighed) summary[2] = summary[0] + __builtin_log2f(summary[1]);
      const float log_total = summary[2];
      for (int key = 0; key < chunk.count * kPanel; key += kLanes)
        store(greatest + key, larger(load(scores + key) - log_total, load(greatest + key)));
    }
  }
}

// `Products` says how a cache's keys and values are multiplied, and `Distant` how those of distant chunks are.
template <class Products, class Distant = Products>
void attend_with(const Attention& a) {
  const int rows = a.queries * a.group;
  const size_t dim = a.cache.padded_dim;
  const Rows scores = {a.scratch, kKeysPerChunk};
  const Rows q = {scores.data + rows * scores.stride, dim};
  const Rows partial = {a.partial, dim + kPanel};
  const Workspace w{a.cache, a.head_dim, rows, q, scores, partial, q.data + rows * q.stride};
  const float scale = kLog2E / __builtin_sqrtf(a.head_dim);
  memset(q.data, 0, sizeof(float) * rows * q.stride);
  memset(partial.data, 0, sizeof(float) * rows * partial.stride);
  for (int row = 0; row < rows; row++) {
    const float* from = a.q.data + row / a.group * a.q.stride + row % a.group * a.head_dim;
    for (int d = 0; d < a.head_dim; d++) q.data[row * q.stride + d] = from[d] * scale;
    partial.data[row * partial.stride + dim] = -__FLT_MAX__;  // finite, so that a row that sees nothing makes no NaN
    if (!a.sinks) continue;
    partial.data[row * partial.stride + dim] = a.sinks[row % a.group] * kLog2E;
    partial.data[row * partial.stride + dim + 1] = 1;
  }
  Products::begin(w);
  constexpr bool kHasTwo = !__is_same(Products, Distant);
  if (kHasTwo) Distant::begin(w);
  for (int first = a.begin; first < a.end; first += kBlocksPerChunk) {
    const Chunk chunk = chunk_from(a, first);
    if (kHasTwo && is_distant(a, chunk, first)) attend_to_chunk<Distant>(a, w, chunk, first);
    else attend_to_chunk<Products>(a, w, chunk, first);
  }
  weigh<Products>(a, w);
  Products::end(w);
}

void attend_floats(float*, const Attention& a) { attend_with<InFloats<float>>(a); }

template <class T>
void attend_floats(T*, const Attention& a) {
  const int dim = a.cache.padded_dim;
  const bool has_distant = a.first_masked >= kFewestBlocksForBytes && dim % kRun == 0 && dim <= kMaxRotatedDim;
  if (a.rounding == Rounding::none) attend_with<InFloats<T>>(a);
  else if (a.rounding == Rounding::bytes && has_distant) attend_with<InSpans<T>, InBytes<T>>(a);
  else attend_with<InSpans<T>>(a);
}

void attend(const Attention& a) {
  if (a.cache.format == Format::q8) attend_with<InCodes<Q8Codes>>(a);
  if (a.cache.format == Format::q4) attend_with<InCodes<Q4Codes>>(a);
  with_element(a.cache.format, [&](auto* type) { attend_floats(type, a); });
}

}  // namespace
}  // namespace kvchat
