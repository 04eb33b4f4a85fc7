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

// Rotates a head and rounds it. Each code is left at the top of its byte.
template <int Bits>
INLINE F16 round_rotated(const float* head, int head_dim, int padded_dim, uint8_t* codes) {
  constexpr int kHalfRange = 1 << (Bits - 1);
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
  F16 scale[kLanes] = {};
  narrow((highest > -lowest ? highest : lowest) / -kHalfRange + poison, scale);
  const float step = load(scale)[0];
  const float divisor = step == 0 ? 1 : step;
  for (int d = 0; d < padded_dim; d++) {
    int8_t code;
    narrow(rotated[d] / divisor, &code);
    codes[d] = uint8_t(code < -kHalfRange ? -kHalfRange : smaller(code, kHalfRange - 1)) << (8 - Bits);
  }
  return scale[0];
}

struct Q4Tile {
  uint8_t* keys;
  uint8_t* values;
  F16* scales;
};

INLINE Q4Tile q4_tile(const HeadCache& cache, int tile) {
  uint8_t* keys = keys_of<uint8_t>(cache, tile);
  uint8_t* values = keys + cache.padded_dim * 3 / 4 * kPanel;
  return {keys, values, (F16*)(values + cache.padded_dim / 2 * kPanel)};
}

void store_q4(const HeadCache& cache, int slot, const float* key, const float* value, int head_dim) {
  const Q4Tile tile = q4_tile(cache, slot / kPanel);
  const int lane = slot % kPanel;
  const int quarter = cache.padded_dim / 4;
  uint8_t codes[kMaxQ4HeadDim];
  tile.scales[lane] = round_rotated<6>(key, head_dim, cache.padded_dim, codes);
  for (int part = 0; part < 3; part++)
    for (int d = 0; d < quarter; d++) {
      const int two_bits = codes[3 * quarter + d] >> (6 - 2 * part) & 3;
      tile.keys[(part * quarter + d) * kPanel + lane] = codes[part * quarter + d] | two_bits;
    }
  tile.scales[kPanel + lane] = round_rotated<4>(value, head_dim, cache.padded_dim, codes);
  for (int d = 0; d < 2 * quarter; d++)
    tile.values[(d / kPanel * kPanel + lane) * kPanel + d % kPanel] = codes[d] | codes[2 * quarter + d] >> 4;
}

// At the top of a byte a code keeps its sign. It is larger there, so its scale shrinks.
INLINE void expand_q4_tile(const Q4Tile& from, const HeadCache& q8, int tile) {
  const auto put = [](uint8_t* to, BitsVec codes) { memcpy(to, &codes, sizeof codes); };
  const int quarter = q8.padded_dim / 4 * kPanel;
  uint8_t* keys = keys_of<uint8_t>(q8, tile);
  uint8_t* values = values_of<uint8_t>(q8, tile);
  float* scales = scales_of<uint8_t>(q8, tile);
  for (int at = 0; at < quarter; at += sizeof(BitsVec)) {
    BitsVec last = {};
    UNROLL for (int part = 0; part < 3; part++) {
      const BitsVec bytes = read<BitsVec>(from.keys + part * quarter + at);
      put(keys + part * quarter + at, bytes & 0xfcfcfcfc);
      last |= (bytes & 0x03030303) << (6 - 2 * part);
    }
    put(keys + 3 * quarter + at, last);
  }
  for (int at = 0; at < 2 * quarter; at += sizeof(BitsVec)) {
    const BitsVec bytes = read<BitsVec>(from.values + at);
    put(values + at, bytes & 0xf0f0f0f0);
    put(values + 2 * quarter + at, bytes << 4 & 0xf0f0f0f0);
  }
  UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
    store(scales + lane, load(from.scales + lane) * (1.f / 4));
    store(scales + kPanel + lane, load(from.scales + kPanel + lane) * (1.f / 16));
  }
}

void store_slot(const HeadCache& cache, int slot, const float* key, const float* value, int head_dim) {
  if (cache.format == Format::q4) store_q4(cache, slot, key, value, head_dim);
  if (cache.format == Format::q8) store_as((int8_t*)nullptr, cache, slot, key, value, head_dim);
  with_element(cache.format, [&](auto* type) { store_as(type, cache, slot, key, value, head_dim); });
}

}  // namespace
}  // namespace kvchat
