// Where a head's keys and values lie in a tile, and how each format stores them.
#pragma once

#include "simd.h"

namespace kvchat {
namespace {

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

// The orthonormal Hadamard transform, on blocks of the largest power of two that divides the head.
// It is its own inverse.
INLINE void hadamard(float* head, int head_dim) {
  const int size = head_dim & -head_dim;
  int distance = 1;
  if (size >= kLanes) {
    for (int d = 0; d < head_dim; d += kLanes) store(head + d, mix_lanes(load(head + d)));
    distance = kLanes;
  }
  for (; distance < size; distance *= 2)
    for (int first = 0; first < head_dim; first += 2 * distance)
      for (int d = first; d < first + distance; d++) {
        const float difference = head[d] - head[d + distance];
        head[d] += head[d + distance];
        head[d + distance] = difference;
      }
  const float scale = 1 / __builtin_sqrtf(size);
  for (int d = 0; d < head_dim; d++) head[d] *= scale;
}

// Rotates a head and rounds it to padded_dim / 2 bytes. Returns its scale.
INLINE float round_to_q4(const float* head, int head_dim, int padded_dim, uint8_t* bytes) {
  float rotated[kMaxQ4HeadDim];
  for (int d = 0; d < padded_dim; d++) rotated[d] = d < head_dim ? head[d] : 0;
  hadamard(rotated, head_dim);
  float highest = 0;
  float lowest = 0;
  float poison = 0;
  for (int d = 0; d < head_dim; d++) {
    highest = larger(rotated[d], highest);
    lowest = rotated[d] < lowest ? rotated[d] : lowest;
    poison += rotated[d] * 0;
  }
  const float scale = (highest > -lowest ? highest : lowest) / -8 + poison;
  const float divisor = __builtin_fabsf(scale) > 1e-30f ? scale : 1;
  const auto code = [&](int d) {
    int8_t rounded;
    narrow(rotated[d] / divisor, &rounded);
    return smaller(rounded, 7) & 15;
  };
  for (int d = 0; d < padded_dim / 2; d++) bytes[d] = code(d) | code(d + padded_dim / 2) << 4;
  return scale;
}

// The bytes of a q4 tile lie like those of a q8 tile with half the dims.
INLINE HeadCache as_bytes(const HeadCache& q4) { return {Format::q8, q4.padded_dim / 2, q4.data, q4.tile_stride}; }

void store_q4(const HeadCache& cache, int slot, const float* key, const float* value, int head_dim) {
  const HeadCache bytes = as_bytes(cache);
  const int tile = slot / kPanel;
  const int lane = slot % kPanel;
  float* scales = scales_of<uint8_t>(bytes, tile) + lane;
  uint8_t key_bytes[kMaxQ4HeadDim / 2];
  uint8_t value_bytes[kMaxQ4HeadDim / 2];
  scales[0] = round_to_q4(key, head_dim, cache.padded_dim, key_bytes);
  scales[kPanel] = round_to_q4(value, head_dim, cache.padded_dim, value_bytes);
  for (int d = 0; d < bytes.padded_dim; d++) {
    keys_of<uint8_t>(bytes, tile)[d * kPanel + lane] = key_bytes[d];
    values_of<uint8_t>(bytes, tile)[(d / kPanel * kPanel + lane) * kPanel + d % kPanel] = value_bytes[d];
  }
}

// Each code goes to the top of a byte, which keeps its sign and makes it 16 times as large.
INLINE void split_nibbles(const uint8_t* from, int count, uint8_t* to) {
  for (int at = 0; at < count; at += sizeof(BitsVec)) {
    const BitsVec both = read<BitsVec>(from + at);
    store((float*)(to + at), (Vec)(both << 4 & 0xf0f0f0f0));
    store((float*)(to + count + at), (Vec)(both & 0xf0f0f0f0));
  }
}

INLINE void expand_q4_tile(const HeadCache& q4, int from, const HeadCache& q8, int to) {
  const HeadCache bytes = as_bytes(q4);
  split_nibbles(keys_of<uint8_t>(bytes, from), bytes.padded_dim * kPanel, keys_of<uint8_t>(q8, to));
  split_nibbles(values_of<uint8_t>(bytes, from), bytes.padded_dim * kPanel, values_of<uint8_t>(q8, to));
  UNROLL for (int lane = 0; lane < 2 * kPanel; lane += kLanes)
    store(scales_of<uint8_t>(q8, to) + lane, load(scales_of<uint8_t>(bytes, from) + lane) * (1.f / 16));
}

void store_slot(const HeadCache& cache, int slot, const float* key, const float* value, int head_dim) {
  if (cache.format == Format::q4) store_q4(cache, slot, key, value, head_dim);
  if (cache.format == Format::q8) store_as((int8_t*)nullptr, cache, slot, key, value, head_dim);
  with_element(cache.format, [&](auto* type) { store_as(type, cache, slot, key, value, head_dim); });
}

}  // namespace
}  // namespace kvchat
