// Tiled attention with an online softmax. Each key and value is read once for a whole query group.
#pragma once

#include "head_cache.h"
#include "tile.h"

namespace kvchat {
namespace {

constexpr float kHidden = -__builtin_inff();

// The blocks that go through the softmax together.
struct Chunk {
  HeadCache cache;
  const Block* blocks;
  int count;
  const uint8_t* upcoming[kBlocksPerChunk];  // the tile to prefetch during each block's values
};

// The tile to prefetch for a block: the one a chunk later, or near the end, one of the next head's first tiles.
INLINE const uint8_t* upcoming_tile(const Attention& a, int block) {
  const int later = block + kBlocksPerChunk;
  if (later < a.block_count) return keys_of<uint8_t>(a.cache, a.blocks[later].tile);
  const Block wrapped = a.blocks[smaller(later - a.block_count, a.block_count - 1)];
  return keys_of<uint8_t>(a.cache, wrapped.tile) + tile_bytes(a.cache.format, a.cache.padded_dim);
}

INLINE Chunk chunk_from(const Attention& a, int first) {
  Chunk chunk{a.cache, a.blocks + first, smaller(kBlocksPerChunk, a.block_count - first), {}};
  for (int b = 0; b < chunk.count; b++) chunk.upcoming[b] = upcoming_tile(a, first + b);
  return chunk;
}

// A q4 chunk is read as q8, from a copy that stays in the first-level cache.
INLINE void expand_q4(Chunk& chunk, Block* blocks, uint8_t* memory) {
  const int dim = chunk.cache.padded_dim;
  const HeadCache q8{Format::q8, dim, memory, tile_bytes(Format::q8, dim)};
  for (int b = 0; b < chunk.count; b++) {
    expand_q4_tile(q4_tile(chunk.cache, chunk.blocks[b].tile), q8, b);
    // value_tile() prefetches only as many bytes as it reads.
    for (size_t at = dim * kPanel; at < tile_bytes(Format::q4, dim); at += 64)
      __builtin_prefetch(chunk.upcoming[b] + at);
    blocks[b] = {b, chunk.blocks[b].first, chunk.blocks[b].count};
  }
  chunk.cache = q8;
  chunk.blocks = blocks;
}

// A key's scale multiplies its score, and a value's scale its weight.
template <class T>
INLINE void apply_scales(const Attention& a, const Chunk& chunk, int rows, int half, float* scores) {
  if constexpr (kScaled<T>)
    for (int b = 0; b < chunk.count; b++) {
      const float* scales = scales_of<T>(chunk.cache, chunk.blocks[b].tile) + half * kPanel;
      const uint8_t* upcoming_end = chunk.upcoming[b] + tile_bytes(a.cache.format, a.cache.padded_dim);
      __builtin_prefetch((const float*)upcoming_end - (2 - half) * kPanel);
      for (float* at = scores + b * kPanel; at < scores + rows * kKeysPerChunk; at += kKeysPerChunk)
        UNROLL for (int lane = 0; lane < kPanel; lane += kLanes)
          store(at + lane, load(at + lane) * load(scales + lane));
    }
}

// Also prefetches the values of the same tiles.
template <class T, int Height, int Panels>
NO_INLINE void score_tile(const HeadCache& cache, const float* q, int head_dim, const Block* blocks, float* scores) {
  const T* keys[Panels];
  UNROLL for (int p = 0; p < Panels; p++) keys[p] = keys_of<T>(cache, blocks[p].tile);
  Tile<Height, Panels> tile;
  tile.clear();
  tile.add_product(q, cache.padded_dim, keys, head_dim, {ptrdiff_t(cache.padded_dim * kPanel * sizeof(T))});
  tile.store_to(scores, kKeysPerChunk);
}

template <class T, int Height, int Panels>
NO_INLINE void value_tile(const Chunk& chunk, const float* weights, int panel, float* out) {
  const int stride = chunk.cache.padded_dim + kPanel;
  Tile<Height, Panels> tile;
  tile.clear();
  for (int b = 0; b < chunk.count; b++) {
    const Block block = chunk.blocks[b];
    const T *start = values_of<T>(chunk.cache, block.tile), *values[Panels];
    UNROLL for (int p = 0; p < Panels; p++) values[p] = start + ((panel + p) * kPanel + block.first) * kPanel;
    const ptrdiff_t ahead = chunk.upcoming[b] - (const uint8_t*)start;
    tile.add_product(weights + b * kPanel + block.first, kKeysPerChunk, values, block.count, {ahead});
  }
  tile.add_from(out, stride);
  tile.store_to(out, stride);
}

void hide_masked(const Attention& a, int rows, int first, int count, float* scores) {
  for (int b = 0; b < count; b++) {
    const Block block = a.blocks[first + b];
    const int column = first + b - a.first_masked;
    if (column < 0 && block.count == kPanel) continue;
    for (int row = 0; row < rows; row++) {
      const unsigned visible =
          column < 0 ? ((1u << block.count) - 1) << block.first
                     : a.mask[row % a.group * a.mask_head_stride + row / a.group * a.mask_query_stride + column];
      float* at = scores + row * kKeysPerChunk + b * kPanel;
      UNROLL for (int lane = 0; lane < kPanel; lane += kLanes)
        store(at + lane, select(lanes_of(visible >> lane), load(at + lane), splat(kHidden)));
    }
  }
}

// Turns one row's scores into weights, and rescales what it has summed so far to the new top score.
INLINE void softmax_chunk(float* scores, int keys, float* partial, int padded_dim) {
  float &top = partial[padded_dim], &total = partial[padded_dim + 1];
  Vec tops = splat(top), totals = {};
  for (int k = 0; k < keys; k += kLanes) tops = larger(load(scores + k), tops);
  const float new_top = largest(tops);
  if (new_top > top) {
    const Vec shrink = exp_negative(splat(top - new_top));
    for (int d = 0; d < padded_dim; d += kLanes) store(partial + d, load(partial + d) * shrink);
    total *= shrink[0];
    top = new_top;
  }
  for (int k = 0; k < keys; k += kLanes) {
    const Vec weights = exp_negative(load(scores + k) - new_top);
    store(scores + k, weights);
    totals += weights;
  }
  total += sum(totals);
}

template <class T>
void attend_as(T*, const Attention& a) {
  const int rows = a.queries * a.group;
  const int dim = a.cache.padded_dim;
  const int stride = dim + kPanel;
  const bool is_q4 = kScaled<T> && a.cache.format == Format::q4;
  float *scores = a.scratch, *q = scores + rows * kKeysPerChunk;
  const float scale = 1 / __builtin_sqrtf(a.head_dim);
  memset(a.partial, 0, sizeof(float) * rows * stride);
  for (int row = 0; row < rows; row++) {
    const float* from = a.q.data + row / a.group * a.q.stride + row % a.group * a.head_dim;
    for (int d = 0; d < a.head_dim; d++) q[row * dim + d] = from[d] * scale;
    if (is_q4) hadamard(q + row * dim, a.head_dim);  // as the keys were
    a.partial[row * stride + dim] = -__FLT_MAX__;    // finite, so that a row that sees nothing makes no NaN
  }
  for (int first = 0; first < a.block_count; first += kBlocksPerChunk) {
    Chunk chunk = chunk_from(a, first);
    Block expanded[kBlocksPerChunk];
    if (is_q4) expand_q4(chunk, expanded, (uint8_t*)(q + rows * dim));
    for_each_tile(rows, chunk.count, [&](auto height, auto width, int row, int b) {
      float* to = scores + row * kKeysPerChunk + b * kPanel;
      score_tile<T, height.value, width.value>(chunk.cache, q + row * dim, a.head_dim, chunk.blocks + b, to);
    });
    apply_scales<T>(a, chunk, rows, 0, scores);
    hide_masked(a, rows, first, chunk.count, scores);
    for (int row = 0; row < rows; row++)
      softmax_chunk(scores + row * kKeysPerChunk, chunk.count * kPanel, a.partial + row * stride, dim);
    apply_scales<T>(a, chunk, rows, 1, scores);
    for_each_tile(rows, dim / kPanel, [&](auto height, auto width, int row, int panel) {
      float* to = a.partial + row * stride + panel * kPanel;
      value_tile<T, height.value, width.value>(chunk, scores + row * kKeysPerChunk, panel, to);
    });
  }
  if (is_q4)
    for (int row = 0; row < rows; row++) hadamard(a.partial + row * stride, a.head_dim);
}

void attend(const Attention& a) {
  if (a.cache.format == Format::q8 || a.cache.format == Format::q4) attend_as((int8_t*)nullptr, a);
  with_element(a.cache.format, [&](auto* type) { attend_as(type, a); });
}

}  // namespace
}  // namespace kvchat
