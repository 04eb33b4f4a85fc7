// Tiled attention with an online softmax. Each key and value is read once for a whole query group.
#pragma once

#include "tile.h"

namespace kvchat {
namespace {

constexpr int kBlocksPerChunk = kKeysPerChunk / kPanel;
constexpr float kHidden = -__builtin_inff();

template <class T>
INLINE T* keys_of(const HeadCache& cache, int tile) { return (T*)(cache.data + tile * cache.tile_stride); }

template <class T>
INLINE T* values_of(const HeadCache& cache, int tile) { return keys_of<T>(cache, tile) + cache.padded_dim * kPanel; }

template <class T>
constexpr bool kScaled = sizeof(T) == 1;

// The keys' scales, then the values'.
template <class T>
INLINE float* scales_of(const HeadCache& cache, int tile) {
  return (float*)(values_of<T>(cache, tile) + cache.padded_dim * kPanel);
}

// Returns what to divide the head by.
INLINE float choose_scale(const float* head, int head_dim, float* scale) {
  float top = 0;
  float poison = 0;
  for (int d = 0; d < head_dim; d++) {
    top = __builtin_fabsf(head[d]) > top ? __builtin_fabsf(head[d]) : top;
    poison += head[d] * 0;  // NaN must not be lost with the codes
  }
  *scale = top / 127 + poison;
  return *scale > 1e-30f ? *scale : 1e-30f;
}

template <class T>
void store_as(T*, const HeadCache& cache, int slot, const float* key, const float* value, int head_dim) {
  const int tile = slot / kPanel;
  const int lane = slot % kPanel;
  T *keys = keys_of<T>(cache, tile) + lane, *values = values_of<T>(cache, tile) + lane * kPanel;
  const float key_scale = kScaled<T> ? choose_scale(key, head_dim, scales_of<T>(cache, tile) + lane) : 1;
  const float value_scale = kScaled<T> ? choose_scale(value, head_dim, scales_of<T>(cache, tile) + kPanel + lane) : 1;
  for (int d = 0; d < head_dim; d++) {
    narrow(key[d] / key_scale, keys + d * kPanel);
    narrow(value[d] / value_scale, values + d / kPanel * kPanel * kPanel + d % kPanel);
  }
}

// A q8 key's scale multiplies its score, and a value's scale its weight.
template <class T>
INLINE void apply_scales(const Attention& a, int rows, int first, int count, int half, float* scores) {
  if constexpr (kScaled<T>)
    for (int b = 0; b < count; b++) {
      const float* scales = scales_of<T>(a.cache, a.blocks[first + b].tile) + half * kPanel;
      const Block later = a.blocks[smaller(first + b + count, a.block_count - 1)];
      __builtin_prefetch(scales_of<T>(a.cache, later.tile) + half * kPanel);
      for (float* at = scores + b * kPanel; at < scores + rows * kKeysPerChunk; at += kKeysPerChunk)
        UNROLL for (int lane = 0; lane < kPanel; lane += kLanes)
          store(at + lane, load(at + lane) * load(scales + lane));
    }
}

// Also prefetches the values of the same tiles.
template <class T, int Height, int Panels>
NO_INLINE void score_tile(const Attention& a, const float* q, const Block* blocks, float* scores) {
  const T* keys[Panels];
  UNROLL for (int p = 0; p < Panels; p++) keys[p] = keys_of<T>(a.cache, blocks[p].tile);
  Tile<Height, Panels> tile;
  tile.clear();
  tile.add_product(q, a.cache.padded_dim, keys, a.head_dim, {ptrdiff_t(a.cache.padded_dim * kPanel * sizeof(T))});
  tile.store_to(scores, kKeysPerChunk);
}

// The keys to prefetch during a block's values: the next chunk's, and after the last, the next head's first.
template <class T>
INLINE const char* upcoming_keys(const Attention& a, int block) {
  const int later = block + kBlocksPerChunk;
  if (later < a.block_count) return (const char*)keys_of<T>(a.cache, a.blocks[later].tile);
  const Block wrapped = a.blocks[smaller(later - a.block_count, a.block_count - 1)];
  return (const char*)keys_of<T>(a.cache, wrapped.tile) + tile_bytes(a.cache.format, a.cache.padded_dim);
}

template <class T, int Height, int Panels>
NO_INLINE void value_tile(const Attention& a, const float* weights, int first, int count, int panel, float* out) {
  const int stride = a.cache.padded_dim + kPanel;
  Tile<Height, Panels> tile;
  tile.clear();
  for (int b = 0; b < count; b++) {
    const Block block = a.blocks[first + b];
    const T *start = values_of<T>(a.cache, block.tile), *values[Panels];
    UNROLL for (int p = 0; p < Panels; p++) values[p] = start + ((panel + p) * kPanel + block.first) * kPanel;
    const ptrdiff_t ahead = upcoming_keys<T>(a, first + b) - (const char*)start;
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
  float *scores = a.scratch, *q = scores + rows * kKeysPerChunk;
  const float scale = 1 / __builtin_sqrtf(a.head_dim);
  memset(a.partial, 0, sizeof(float) * rows * stride);
  for (int row = 0; row < rows; row++) {
    const float* from = a.q.data + row / a.group * a.q.stride + row % a.group * a.head_dim;
    for (int d = 0; d < a.head_dim; d++) q[row * dim + d] = from[d] * scale;
    a.partial[row * stride + dim] = -__FLT_MAX__;  // finite, so that a row that sees nothing makes no NaN
  }
  for (int first = 0; first < a.block_count; first += kBlocksPerChunk) {
    const int count = smaller(kBlocksPerChunk, a.block_count - first);
    for_each_tile(rows, count, [&](auto height, auto width, int row, int b) {
      float* to = scores + row * kKeysPerChunk + b * kPanel;
      score_tile<T, height.value, width.value>(a, q + row * dim, a.blocks + first + b, to);
    });
    apply_scales<T>(a, rows, first, count, 0, scores);
    hide_masked(a, rows, first, count, scores);
    for (int row = 0; row < rows; row++)
      softmax_chunk(scores + row * kKeysPerChunk, count * kPanel, a.partial + row * stride, dim);
    apply_scales<T>(a, rows, first, count, 1, scores);
    for_each_tile(rows, dim / kPanel, [&](auto height, auto width, int row, int panel) {
      float* to = a.partial + row * stride + panel * kPanel;
      value_tile<T, height.value, width.value>(a, scores + row * kKeysPerChunk, first, count, panel, to);
    });
  }
}

void store_slot(const HeadCache& cache, int slot, const float* key, const float* value, int head_dim) {
  if (cache.format == Format::q8) store_as((int8_t*)nullptr, cache, slot, key, value, head_dim);
  with_element(cache.format, [&](auto* type) { store_as(type, cache, slot, key, value, head_dim); });
}

void attend(const Attention& a) {
  if (a.cache.format == Format::q8) attend_as((int8_t*)nullptr, a);
  with_element(a.cache.format, [&](auto* type) { attend_as(type, a); });
}

}  // namespace
}  // namespace kvchat
