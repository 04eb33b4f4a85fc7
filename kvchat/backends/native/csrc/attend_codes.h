// The two products of attention over a quantised cache. Its codes go from memory into integer products, where they
// meet queries and weights of 16 bits with q8, and of 8 bits with q4.
#pragma once

#include "chunk.h"
#include "dot.h"

namespace kvchat {
namespace {

constexpr int kWordsPerRun = 8;  // without VNNI, the products of bytes are summed in 16 bits for so long

// Each format says how to read a vector of words. `run` and `words` point at that vector's first word.
struct Q8Codes {
  using Left = int16_t;
  using Multiply = PairDot;
  static constexpr auto tile = q8_tile;
  static constexpr int kPack = 2;
  static constexpr int kKeyRunBytes = 16 * kPanel;
  static constexpr int kPanelsPerByte = 1;
  static constexpr float kKeyOffset = 0;
  static constexpr float kValueOffset = 0;
  static constexpr float kTopCode = 16383;  // so that 1,024 products fit 32 bits
  static constexpr bool kWidens = false;

  static INLINE IntVec key_word(const int8_t* run, int word) { return PairDot::load(run + word * kPack * kPanel); }
  static INLINE IntVec value_word(const int8_t* words, int) { return PairDot::load(words); }
  static INLINE float query_size(const float*, int, float top) { return top; }
  static INLINE void rotate(float*, int) {}
};

struct Q4Codes {
  using Left = int8_t;
  using Multiply = Dot;
  static constexpr auto tile = q4_tile;
  static constexpr int kPack = 4;
  static constexpr int kKeyRunBytes = 24 * kPanel;
  static constexpr int kPanelsPerByte = 2;
  static constexpr float kKeyOffset = 32;
  static constexpr float kValueOffset = 8;
  static constexpr float kTopCode = 127;
  static constexpr bool kWidens = Dot::kWidensEachRun;

  static INLINE IntVec key_word(const uint8_t* run, int word) {
    const auto stored = [&](int index) { return read<BitsVec>(run + index * kPack * kPanel); };
    if (word < 6) return (IntVec)(stored(word) >> 2 & 0x3f3f3f3f);
    const auto two_bits = [&](int part) { return (stored(word - 6 + 2 * part) & 0x03030303) << (4 - 2 * part); };
    return (IntVec)(two_bits(0) | two_bits(1) | two_bits(2));
  }

  static INLINE IntVec value_word(const uint8_t* words, int panel) {
    return (IntVec)(read<BitsVec>(words) >> (panel % 2 ? 0 : 4) & 0x0f0f0f0f);
  }

  // What gets the top code. The codes of one sign that go into a 16-bit sum must not exceed 520, which is 32,767 / 63.
  static INLINE float query_size(const float* q, int dim, float top) {
    constexpr float kMaxTotal = 512;  // rounding can add 8
    for (int first = 0; first < dim; first += kRun) {
      Vec positive = {};
      Vec negative = {};
      UNROLL for (int lane = 0; lane < kRun; lane += kLanes) {
        positive += larger(load(q + first + lane), Vec{});
        negative += larger(-load(q + first + lane), Vec{});
      }
      top = larger(largest(larger(add_by_sum(positive), add_by_sum(negative))) * (kTopCode / kMaxTotal), top);
    }
    return top;
  }

  static INLINE void rotate(float* head, int head_dim) { hadamard(head, head_dim); }
};

template <class Codes>
struct InCodes {
  using Left = typename Codes::Left;

  // What a row's codes stand for. The codes follow it.
  struct Header {
    float scale;
    float total;  // of the codes
  };

  // Rows of codes, each after its header.
  struct LeftRows {
    char* data;
    size_t stride;
    INLINE Header& header(int row) const { return *(Header*)(data + row * stride); }
    INLINE Left* codes(int row) const { return (Left*)(&header(row) + 1); }
  };

  static INLINE LeftRows weights_of(const Workspace& w, int row) {
    constexpr size_t kStride = sizeof(Header) + kKeysPerChunk * sizeof(Left);
    return {(char*)w.rounded + row * kStride, kStride};
  }

  static INLINE LeftRows queries_of(const Workspace& w, int row) {
    const size_t stride = sizeof(Header) + w.cache.padded_dim * sizeof(Left);
    return {weights_of(w, w.rows).data + row * stride, stride};
  }

  // `size` gets the top code. `poison` is 0, or NaN if a value is not finite.
  static INLINE void round_left(const float* x, int count, float size, float poison, LeftRows out) {
    size = larger(size, 1e-30f);
    out.header(0) = {size * (1 / Codes::kTopCode) + poison, sum(write_codes(x, count, Codes::kTopCode / size, out.codes(0)))};
  }

  static void begin(const Workspace& w) {
    const int dim = w.cache.padded_dim;
    for (int row = 0; row < w.rows; row++) {
      float* q = w.q.data + row * w.q.stride;
      Codes::rotate(q, w.head_dim);  // as the keys were
      Vec tops = {};
      Vec poison = {};
      for (int d = 0; d < dim; d += kLanes) {
        tops = larger(magnitude(load(q + d)), tops);
        poison += load(q + d) * 0.f;
      }
      round_left(q, dim, Codes::query_size(q, dim, largest(tops)), sum(poison), queries_of(w, row));
    }
  }

  static void end(const Workspace& w) {
    for (int row = 0; row < w.rows; row++) Codes::rotate(w.partial.data + row * w.partial.stride, w.head_dim);
  }

  // Calls add_run(sums, run) for each run, and then finish(row, v, the sum over all runs).
  template <int Height, int Vecs, class AddRun, class Finish>
  static INLINE void sum_runs(int runs, AddRun add_run, Finish finish) {
    IntVec sums[Height][Vecs];
    IntVec widened[Height][Vecs];
    for_each_sum<Height, Vecs>([&](int row, int v) { sums[row][v] = widened[row][v] = IntVec{}; });
    int run = 0;
    do {
      add_run(sums, run);
      if constexpr (Codes::kWidens)
        for_each_sum<Height, Vecs>([&](int row, int v) {
          widened[row][v] += Dot::widen(sums[row][v]);
          sums[row][v] = IntVec{};
        });
    } while (++run < runs);
    for_each_sum<Height, Vecs>([&](int row, int v) { finish(row, v, to_floats(widened[row][v] + sums[row][v])); });
  }

  template <int Height, int Panels>
  static NO_INLINE void score_tile(const Workspace& w, const Chunk& chunk, int first_row, int first_block) {
    constexpr int kVecs = Panels * kVecsPerPanel;
    const LeftRows q = queries_of(w, first_row);
    float* scores = from_corner(w.scores, first_row, first_block * kPanel).data;
    decltype(Codes::tile(w.cache, 0)) tiles[Panels];
    UNROLL for (int p = 0; p < Panels; p++) tiles[p] = Codes::tile(w.cache, chunk.blocks[first_block + p].tile);

    const auto add_run = [&](IntVec (&sums)[Height][kVecs], int run) {
      const size_t at = run * Codes::kKeyRunBytes;
      UNROLL for (int word = 0; word < kWordsPerRun; word++) {
        if (word * 64 < Codes::kKeyRunBytes)
          UNROLL for (int p = 0; p < Panels; p++) __builtin_prefetch(chunk.upcoming[first_block + p] + at + word * 64);
        KEEP_LOADS_HERE();
        IntVec keys[kVecs];
        UNROLL for (int v = 0; v < kVecs; v++)
          keys[v] = Codes::key_word(tiles[v / kVecsPerPanel].keys + at + v % kVecsPerPanel * kLanes * Codes::kPack, word);
        add_word<typename Codes::Multiply>(sums, keys, q.codes(0) + (run * kWordsPerRun + word) * Codes::kPack, q.stride);
      }
    };
    sum_runs<Height, kVecs>(w.cache.padded_dim / (kWordsPerRun * Codes::kPack), add_run, [&](int row, int v, Vec dots) {
      const Vec scales = load(tiles[v / kVecsPerPanel].scales + v % kVecsPerPanel * kLanes);
      if constexpr (Codes::kKeyOffset != 0) dots -= Codes::kKeyOffset * q.header(row).total;
      store(scores + row * kKeysPerChunk + v * kLanes, dots * q.header(row).scale * scales);
    });
  }

  // A run may take two blocks. Past the last block the weights are zero, so any tile will do.
  template <int Height, int Panels>
  static NO_INLINE void value_tile(const Workspace& w, const Chunk& chunk, int first_row, int first_panel) {
    constexpr int kVecs = Panels * kVecsPerPanel;
    constexpr int kWordsPerBlock = kPanel / Codes::kPack;
    constexpr int kBlocksPerRun = kWordsPerRun / kWordsPerBlock;
    constexpr int kWordBytes = Codes::kPack * kPanel;
    const LeftRows weights = weights_of(w, first_row);
    const Rows out = from_corner(w.partial, first_row, first_panel * kPanel);
    if (Panels > 1 && first_panel % 2) __builtin_unreachable();

    const auto add_run = [&](IntVec (&sums)[Height][kVecs], int run) {
      UNROLL for (int part = 0; part < kBlocksPerRun; part++) {
        const int b = run * kBlocksPerRun + part;
        const int read_block = smaller(b, chunk.count - 1);
        const auto tile = Codes::tile(w.cache, chunk.blocks[read_block].tile);
        const auto* values = tile.values + first_panel / Codes::kPanelsPerByte * kPanel * kPanel;
        const uint8_t* upcoming = chunk.upcoming[read_block] + (values - tile.keys);
        UNROLL for (int word = 0; word < kWordsPerBlock; word++) {
          KEEP_LOADS_HERE();
          IntVec right[kVecs];
          UNROLL for (int v = 0; v < kVecs; v++) {
            const int panel = v / kVecsPerPanel;
            const int at = panel / Codes::kPanelsPerByte * kPanel * kPanel + word * kWordBytes;
            if (v % (kVecsPerPanel * Codes::kPanelsPerByte) == 0 && at % 64 == 0) __builtin_prefetch(upcoming + at);
            right[v] = Codes::value_word(values + at + v % kVecsPerPanel * kLanes * Codes::kPack, Panels > 1 ? panel : first_panel);
          }
          add_word<typename Codes::Multiply>(sums, right, weights.codes(0) + b * kPanel + word * Codes::kPack, weights.stride);
        }
      }
    };
    sum_runs<Height, kVecs>((chunk.count + kBlocksPerRun - 1) / kBlocksPerRun, add_run, [&](int row, int v, Vec dots) {
      float* to = out.data + row * out.stride + v * kLanes;
      if constexpr (Codes::kValueOffset != 0) dots -= Codes::kValueOffset * weights.header(row).total;
      store(to, fma(dots, splat(weights.header(row).scale), load(to)));
    });
  }

  static void score(const Workspace& w, const Chunk& chunk) {
    for_each_tile(w.rows, chunk.count, [&](auto height, auto width, int row, int b) {
      score_tile<height.value, width.value>(w, chunk, row, b);
    });
  }

  static void add_values(const Workspace& w, const Chunk& chunk) {
    // A value's scale multiplies its weight.
    const int vecs = chunk.count * kVecsPerPanel;
    Vec scales[kBlocksPerChunk * kVecsPerPanel];
    Vec poison = {};
    for (int b = 0; b < chunk.count; b++) {
      const auto tile = Codes::tile(w.cache, chunk.blocks[b].tile);
      const uint8_t* upcoming = chunk.upcoming[b] + ((uint8_t*)tile.scales - (uint8_t*)tile.keys);
      for (size_t at = 0; at < 2 * kPanel * sizeof *tile.scales; at += 64) __builtin_prefetch(upcoming + at);
      UNROLL for (int v = 0; v < kVecsPerPanel; v++) {
        const Vec own = select(lanes_of(chunk.seen[b] >> v * kLanes), load(tile.scales + kPanel + v * kLanes), Vec{});
        scales[b * kVecsPerPanel + v] = own;
        poison += own * 0.f;
      }
    }
    for (int row = 0; row < w.rows; row++) {
      float* weights = w.scores.data + row * kKeysPerChunk;
      Vec tops = {};
      for (int v = 0; v < vecs; v++) {
        const Vec own = load(weights + v * kLanes) * scales[v];
        store(weights + v * kLanes, own);
        tops = larger(magnitude(own), tops);
      }
      const LeftRows out = weights_of(w, row);
      round_left(weights, chunk.count * kPanel, largest(tops), sum(poison), out);
      if (chunk.count % 2) memset(out.codes(0) + chunk.count * kPanel, 0, kPanel * sizeof(Left));
    }
    for_each_tile(w.rows, w.cache.padded_dim / kPanel, [&](auto height, auto width, int row, int panel) {
      value_tile<height.value, width.value>(w, chunk, row, panel);
    });
  }
};

}  // namespace
}  // namespace kvchat
