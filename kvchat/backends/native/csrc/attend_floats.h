// The two products of attention over a cache of floats: in float32, or for many rows in 16-bit integers.
#pragma once

#include "chunk.h"
#include "spans.h"

namespace kvchat {
namespace {

template <class T>
struct InFloats {
  static void begin(const Workspace&) {}
  static void end(const Workspace&) {}

  // Also prefetches the values of the same tiles.
  template <int Height, int Panels>
  static NO_INLINE void score_tile(const Workspace& w, const float* q, const uint8_t* const* tiles, float* scores) {
    const T* keys[Panels];
    UNROLL for (int p = 0; p < Panels; p++) keys[p] = (const T*)tiles[p];
    Tile<Height, Panels> tile;
    tile.clear();
    tile.add_product(q, w.q.stride, keys, w.head_dim, {ptrdiff_t(w.cache.padded_dim * kPanel * sizeof(T))});
    tile.store_to(scores, kKeysPerChunk);
  }

  // Also prefetches the keys of the upcoming tiles.
  template <int Height, int Panels>
  static NO_INLINE void value_tile(const Workspace& w, const Chunk& chunk, const float* weights, int panel, Rows out) {
    Tile<Height, Panels> tile;
    tile.clear();
    for (int b = 0; b < chunk.count; b++) {
      const Block block = chunk.blocks[b];
      const T* start = (const T*)chunk.tiles[b] + w.cache.padded_dim * kPanel;
      const T* values[Panels];
      UNROLL for (int p = 0; p < Panels; p++) values[p] = start + ((panel + p) * kPanel + block.first) * kPanel;
      const ptrdiff_t ahead = chunk.upcoming[b] - (const uint8_t*)start;
      tile.add_product(weights + b * kPanel + block.first, kKeysPerChunk, values, block.count, {ahead});
    }
    tile.add_from(out.data, out.stride);
    tile.store_to(out.data, out.stride);
  }

  static void score(const Workspace& w, const Chunk& chunk) {
    for_each_tile(w.rows, chunk.count, [&](auto height, auto width, int row, int b) {
      float* scores = from_corner(w.scores, row, b * kPanel).data;
      score_tile<height.value, width.value>(w, w.q.data + row * w.q.stride, chunk.tiles + b, scores);
    });
  }

  static void add_values(const Workspace& w, const Chunk& chunk) {
    for_each_tile(w.rows, w.cache.padded_dim / kPanel, [&](auto height, auto width, int row, int panel) {
      const float* weights = w.scores.data + row * kKeysPerChunk;
      value_tile<height.value, width.value>(w, chunk, weights, panel, from_corner(w.partial, row, panel * kPanel));
    });
  }
};

template <class T>
struct InSpans {
  static void begin(const Workspace& w) { round_spans(w.q, w.rows, w.cache.padded_dim, w.queries<Span>(0), w.rows); }
  static void end(const Workspace&) {}

  static void score(const Workspace& w, const Chunk& chunk) {
    const int lines = tile_bytes(w.cache.format, w.cache.padded_dim) / 64;
    const int lines_per_tile = (lines * kTileRows + w.rows - 1) / w.rows;
    for (int first = 0; first < w.head_dim; first += kSpan) {
      const auto keys_in = [&](int b) {
        const T* keys = (const T*)chunk.tiles[b] + first * kPanel;
        return [keys](int d, int lane) { return load(keys + d * kPanel + lane); };
      };
      const auto prefetch = [&](int b, int row, int) {
        if (first == 0) prefetch_share(chunk.upcoming[b], row, lines_per_tile);
      };
      const Span* q = w.queries<Span>(first);
      multiply_span(q, w.rows, smaller(kSpan, w.head_dim - first), chunk.count, keys_in, prefetch, w.scores, first > 0);
    }
  }

  static void add_values(const Workspace& w, const Chunk& chunk) {
    const int keys = chunk.count * kPanel;
    Span* weights = w.weights<Span>();
    round_span(w.scores, w.rows, keys, weights);
    // A panel's slots share their scales, so one that no row sees gives way to zeros.
    alignas(64) static const T kZeros[kPanel] = {};
    const T* values[kKeysPerChunk];
    const auto values_in = [&](int panel) {
      for (int b = 0; b < chunk.count; b++) {
        const T* start = (const T*)chunk.tiles[b] + (w.cache.padded_dim + panel * kPanel) * kPanel;
        UNROLL for (int slot = 0; slot < kPanel; slot++)
          values[b * kPanel + slot] = chunk.seen[b] >> slot & 1 ? start + slot * kPanel : kZeros;
      }
      return [&](int k, int lane) { return load(values[k] + lane); };
    };
    multiply_span(weights, w.rows, keys, w.cache.padded_dim / kPanel, values_in, [](int, int, int) {}, w.partial, true);
  }
};

}  // namespace
}  // namespace kvchat
