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

  static constexpr int kRowBytes = kPanel * sizeof(T);  // of a panel

  template <int Height, int Panels>
  static NO_INLINE void score_tile(const Workspace& w, const Chunk& chunk, int row, int b) {
    const T* keys[Panels];
    UNROLL for (int p = 0; p < Panels; p++) keys[p] = (const T*)chunk.tiles[b + p];
    const size_t bytes_read = b * w.cache.padded_dim * kRowBytes;
    Tile<Height, Panels> tile;
    tile.clear();
    tile.add_product(w.q.data + row * w.q.stride, w.q.stride, keys, w.cache.padded_dim,
                     [&](size_t d) { chunk.prefetch<Panels * kRowBytes>(bytes_read + d * Panels * kRowBytes); });
    tile.store_to(w.scores.data + row * kKeysPerChunk + b * kPanel, kKeysPerChunk);
  }

  template <int Height, int Panels>
  static NO_INLINE void value_tile(const Workspace& w, const Chunk& chunk, int row, int panel) {
    const float* weights = w.scores.data + row * kKeysPerChunk;
    const Rows out = from_corner(w.partial, row, panel * kPanel);
    const size_t first_row = w.cache.padded_dim + panel * kPanel;  // in a tile
    Tile<Height, Panels> tile;
    tile.clear();
    for (int b = 0; b < chunk.count; b++) {
      const Block block = chunk.blocks[b];
      const T* values[Panels];
      UNROLL for (int p = 0; p < Panels; p++)
        values[p] = (const T*)chunk.tiles[b] + (first_row + p * kPanel + block.first) * kPanel;
      const size_t bytes_read = (first_row * kBlocksPerChunk + b * Panels * kPanel) * kRowBytes;
      tile.add_product(weights + b * kPanel + block.first, kKeysPerChunk, values, block.count,
                       [&](size_t k) { chunk.prefetch<Panels * kRowBytes>(bytes_read + k * Panels * kRowBytes); });
    }
    tile.add_from(out.data, out.stride);
    tile.store_to(out.data, out.stride);
  }

  static void score(const Workspace& w, const Chunk& chunk) {
    for_each_tile(w.rows, chunk.count, [&](auto height, auto width, int row, int b) {
      score_tile<height.value, width.value>(w, chunk, row, b);
    });
  }

  static void add_values(const Workspace& w, const Chunk& chunk) {
    for_each_tile(w.rows, w.cache.padded_dim / kPanel, [&](auto height, auto width, int row, int panel) {
      value_tile<height.value, width.value>(w, chunk, row, panel);
    });
  }
};

// Prefetches the next chunk, a share before each tile of scores.
struct ChunkAhead {
  const Chunk& chunk;
  float per_row;
  int lines = 0;  // of a tile. Only a head's first span prefetches

  INLINE ChunkAhead(const Workspace& w, const Chunk& chunk, int first_dim)
      : chunk(chunk), per_row(1.f / w.rows) {
    if (first_dim == 0) lines = tile_bytes(w.cache.format, w.cache.padded_dim) / 64;
  }

  INLINE void operator()(int b, int row, int height) const {
    for_each_line_in_share(lines, row, height, per_row, [&](int line) { chunk.prefetch(64 * (b * lines + line)); });
  }
};

struct NoAhead {
  INLINE void operator()(int, int, int) const {}
};

template <class T>
struct InSpans {
  static void begin(const Workspace& w) { round_spans(w.q, w.rows, w.cache.padded_dim, w.queries<Span>(0), w.rows); }
  static void end(const Workspace&) {}

  static void score(const Workspace& w, const Chunk& chunk) {
    for (int first = 0; first < w.head_dim; first += kSpan) {
      const auto keys_in = [&](int b) {
        const T* keys = (const T*)chunk.tiles[b] + first * kPanel;
        return [keys](int d) { return keys + d * kPanel; };
      };
      const Span* q = w.queries<Span>(first);
      const int depth = smaller(kSpan, w.head_dim - first);
      multiply_span<T>(q, w.rows, depth, chunk.count, keys_in, ChunkAhead(w, chunk, first), w.scores, first > 0);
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
      return [&](int k) { return values[k]; };
    };
    multiply_span<T>(weights, w.rows, keys, w.cache.padded_dim / kPanel, values_in, NoAhead(), w.partial, true);
  }
};

}  // namespace
}  // namespace kvchat
