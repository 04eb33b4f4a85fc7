// Where a head's keys and values lie in a tile, and how each format stores them.
#pragma once

#include "simd.h"

namespace kvchat {
namespace {

template <class T>
INLINE T* keys_of(const HeadCache& cache, int tile) { return (T*)(cache.data + tile * cache.tile_stride); }

template <class T>
INLINE T* values_of(const HeadCache& cache, int tile) { return keys_of<T>(cache, tile) + cache.padded_dim * kPanel; }

// Where element (k, lane) of a panel is, if `Pack` neighbours along k lie together.
template <int Pack>
INLINE int packed_index(int k, int lane) { return (k / Pack * kPanel + lane) * Pack + k % Pack; }

template <int Pack>
INLINE int value_index(int slot, int d) { return d / kPanel * kPanel * kPanel + packed_index<Pack>(slot, d % kPanel); }

template <class T>
void store_floats(T*, const HeadCache& cache, int slot, const float* key, const float* value, int head_dim) {
  T* keys = keys_of<T>(cache, slot / kPanel);
  T* values = values_of<T>(cache, slot / kPanel);
  for (int d = 0; d < head_dim; d++) {
    narrow(key[d], keys + packed_index<1>(d, slot % kPanel));
    narrow(value[d], values + value_index<1>(slot % kPanel, d));
  }
}

// The parts of a quantised tile. The keys' scales are followed by the values'.
template <class Code, class Scale>
struct CodeTile {
  Code* keys;
  Code* values;
  Scale* scales;
};

INLINE CodeTile<int8_t, float> q8_tile(const HeadCache& cache, int tile) {
  int8_t* values = values_of<int8_t>(cache, tile);
  return {keys_of<int8_t>(cache, tile), values, (float*)(values + cache.padded_dim * kPanel)};
}

INLINE CodeTile<uint8_t, F16> q4_tile(const HeadCache& cache, int tile) {
  uint8_t* keys = keys_of<uint8_t>(cache, tile);
  uint8_t* values = keys + cache.padded_dim * 3 / 4 * kPanel;
  return {keys, values, (F16*)(values + cache.padded_dim / 2 * kPanel)};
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

void store_q8(const HeadCache& cache, int slot, const float* key, const float* value, int head_dim) {
  const auto tile = q8_tile(cache, slot / kPanel);
  const int lane = slot % kPanel;
  const float key_scale = choose_scale(key, head_dim, tile.scales + lane);
  const float value_scale = choose_scale(value, head_dim, tile.scales + kPanel + lane);
  for (int d = 0; d < head_dim; d++) {
    narrow(key[d] / key_scale, tile.keys + packed_index<2>(d, lane));
    narrow(value[d] / value_scale, tile.values + value_index<2>(lane, d));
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

// Rotates a head and rounds it. Each code is made unsigned, and left at the top of its byte.
template <int Bits>
INLINE F16 round_rotated(const float* head, int head_dim, int padded_dim, uint8_t* codes) {
  constexpr int kHalfRange = 1 << (Bits - 1);
  float rotated[kMaxRotatedDim];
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
    codes[d] = (code < -kHalfRange ? 0 : smaller(code, kHalfRange - 1) + kHalfRange) << (8 - Bits);
  }
  return scale[0];
}

void store_q4(const HeadCache& cache, int slot, const float* key, const float* value, int head_dim) {
  constexpr int kQuarter = kRun / 4;
  const auto tile = q4_tile(cache, slot / kPanel);
  const int lane = slot % kPanel;
  uint8_t codes[kMaxRotatedDim];
  tile.scales[lane] = round_rotated<6>(key, head_dim, cache.padded_dim, codes);
  for (int first = 0; first < cache.padded_dim; first += kRun)
    for (int i = 0; i < 3 * kQuarter; i++) {
      const int two_bits = codes[first + 3 * kQuarter + i % kQuarter] >> (6 - i / kQuarter * 2) & 3;
      tile.keys[packed_index<4>(first * 3 / 4 + i, lane)] = codes[first + i] | two_bits;
    }
  tile.scales[kPanel + lane] = round_rotated<4>(value, head_dim, cache.padded_dim, codes);
  for (int first = 0; first < cache.padded_dim; first += kRun)
    for (int i = 0; i < kRun / 2; i++)
      tile.values[value_index<4>(lane, first / 2 + i)] = codes[first + i] | codes[first + kRun / 2 + i] >> 4;
}

void store_slot(const HeadCache& cache, int slot, const float* key, const float* value, int head_dim) {
  if (cache.format == Format::q4) store_q4(cache, slot, key, value, head_dim);
  if (cache.format == Format::q8) store_q8(cache, slot, key, value, head_dim);
  with_element(cache.format, [&](auto* type) { store_floats(type, cache, slot, key, value, head_dim); });
}

}  // namespace
}  // namespace kvchat
