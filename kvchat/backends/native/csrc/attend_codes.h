// The two products of attention over a quantised cache. Its codes go from memory into integer products, where they
// meet queries and weights of 16 bits with q8, and of 8 bits with q4.
#pragma once

#include "chunk.h"
#include "spans.h"

namespace kvchat {
namespace {

constexpr int kWordsPerRun = 8;  // without VNNI, products of bytes are summed in 16 bits for so long

// A format says how to round what meets its codes, and how to read a vector of their words.
struct Q8Codes {
  using Left = Span;
  using Multiply = PairDot;
  using Scale = float;
  static constexpr int kPack = 2;  // codes in a word
  static constexpr int kKeyBits = 8;
  static constexpr int kValueBits = 8;
  static constexpr bool kWidens = false;

  static INLINE void rotate(float*, int) {}
  static INLINE void round_queries(Rows q, int rows, int dim, Left* out) { round_span(q, rows, dim, out); }
  static INLINE void round_weights(Rows x, int rows, int keys, Left* out) { round_span(x, rows, keys, out); }
  static INLINE IntVec key_word(const uint8_t* run, int word) { return PairDot::load(run + word * kPack * kPanel); }
  static INLINE IntVec value_word(const uint8_t* words, int) { return PairDot::load(words); }
  static INLINE Vec product(Vec dots, const Left& left, int) { return dots * left.scale; }
};

struct Q4Codes {
  using Left = ByteSpan;
  using Multiply = Dot;
  using Scale = F16;
  static constexpr int kPack = 4;
  static constexpr int kKeyBits = 6;
  static constexpr int kValueBits = 4;
  static constexpr bool kWidens = Dot::kWidensEachRun;

  static INLINE void rotate(float* head, int head_dim) { hadamard(head, head_dim); }

  // size_of(row, its largest magnitude) is what gets the code 127.
  template <class SizeOf>
  static INLINE void round(Rows x, int rows, int count, Left* out, SizeOf size_of) {
    for (int row = 0; row < rows; row++) {
      const float* own = x.data + row * x.stride;
      Vec tops = splat(1e-30f);
      for (int k = 0; k < count; k += kLanes) tops = larger(magnitude(load(own + k)), tops);
      out[row].scale = size_of(own, largest(tops)) * (1 / 127.f);
    }
    // A NaN lives on in the total.
    for (int row = 0; row < rows; row++)
      out[row].total = sum(write_codes(x.data + row * x.stride, count, 1 / out[row].scale, out[row].codes));
  }

  // The codes of one sign that go into a 16-bit sum must not add up to more than 32,767 / 63.
  static INLINE void round_queries(Rows q, int rows, int dim, Left* out) {
    constexpr float kMaxTotal = 512;  // rounding can add 8
    round(q, rows, dim, out, [&](const float* own, float size) {
      for (int first = 0; first < dim; first += kRun) {
        Vec positive = {};
        Vec negative = {};
        UNROLL for (int lane = 0; lane < kRun; lane += kLanes) {
          positive += larger(load(own + first + lane), Vec{});
          negative += larger(-load(own + first + lane), Vec{});
        }
        size = larger(largest(larger(add_by_sum(positive), add_by_sum(negative))) * (127 / kMaxTotal), size);
      }
      return size;
    });
  }

  static INLINE void round_weights(Rows weights, int rows, int keys, Left* out) {
    round(weights, rows, keys, out, [](const float*, float size) { return size; });
  }

  static INLINE IntVec key_word(const uint8_t* run, int word) {
    const auto stored = [&](int index) { return read<BitsVec>(run + index * kPack * kPanel); };
    if (word < 6) return (IntVec)(stored(word) >> 2 & 0x3f3f3f3f);
    const auto two_bits = [&](int part) { return (stored(word - 6 + 2 * part) & 0x03030303) << (4 - 2 * part); };
    return (IntVec)(two_bits(0) | two_bits(1) | two_bits(2));
  }

  static INLINE IntVec value_word(const uint8_t* words, int panel) {
    return (IntVec)(read<BitsVec>(words) >> (panel % 2 ? 0 : 4) & 0x0f0f0f0f);
  }

  // Takes off what made codes of so many bits unsigned.
  static INLINE Vec product(Vec dots, const Left& left, int bits) {
    return fma(splat(left.total), splat(-(1 << (bits - 1))), dots) * left.scale;
  }
};

template <class Codes>
struct InCodes {
  using Left = typename Codes::Left;
  using Multiply = typename Codes::Multiply;
  using Scale = typename Codes::Scale;
  static constexpr int kPack = Codes::kPack;
  static constexpr int kCodesPerRun = kWordsPerRun * kPack;
  static constexpr int kKeyRunBytes = kCodesPerRun * Codes::kKeyBits / 8 * kPanel;
  static constexpr int kScaleBytes = 2 * kPanel * sizeof(Scale);
  static constexpr int kPanelsPerByte = 8 / Codes::kValueBits;

  static INLINE size_t key_bytes(size_t dims) { return dims * Codes::kKeyBits / 8 * kPanel; }
  static INLINE size_t value_bytes(size_t dims) { return dims * Codes::kValueBits / 8 * kPanel; }
  static INLINE size_t code_bytes(const Workspace& w) { return key_bytes(w.q.stride) + value_bytes(w.q.stride); }

  static void begin(const Workspace& w) {
    const int dim = w.cache.padded_dim;
    for (int row = 0; row < w.rows; row++) Codes::rotate(w.q.data + row * w.q.stride, w.head_dim);  // as the keys were
    for (int first = 0; first < dim; first += kSpan)
      Codes::round_queries(from_corner(w.q, 0, first), w.rows, smaller(kSpan, dim - first), w.queries<Left>(first));
  }

  static void end(const Workspace& w) {
    for (int row = 0; row < w.rows; row++) Codes::rotate(w.partial.data + row * w.partial.stride, w.head_dim);
  }

  // One span of the queries, from `first_dim` on, against all blocks.
  template <int Height>
  static NO_INLINE void score_rows(const Workspace& w, const Chunk& chunk, int first_row, int first_dim) {
    const Left* q = w.queries<Left>(first_dim) + first_row;
    const int runs = smaller(kSpan, w.cache.padded_dim - first_dim) / kCodesPerRun;
    const size_t keys_at = key_bytes(first_dim);
    const size_t scales_at = code_bytes(w);
    for_each_width<tile_width(Height)>(0, chunk.count, [&](auto width, int b) {
      constexpr int kVecs = width.value * kVecsPerPanel;
      float* scores = w.scores.data + first_row * kKeysPerChunk + b * kPanel;
      const auto add_run = [&](IntVec (&sums)[Height][kVecs], int run) {
        const uint8_t* keys[width.value];
        UNROLL for (int p = 0; p < width.value; p++) keys[p] = chunk.tiles[b + p] + keys_at + run * kKeyRunBytes;
        const size_t bytes_read = keys_at * kBlocksPerChunk + (b * runs + run * width.value) * kKeyRunBytes;
        if (first_row == 0) chunk.prefetch<width.value * kKeyRunBytes>(bytes_read);
        UNROLL for (int word = 0; word < kWordsPerRun; word++) {
          const auto right = [&](int v) {
            return Codes::key_word(keys[v / kVecsPerPanel] + v % kVecsPerPanel * kLanes * kPack, word);
          };
          add_word<Multiply>(sums, right, q->codes + run * kCodesPerRun + word * kPack, sizeof *q);
        }
      };
      sum_runs<Height, kVecs, Codes::kWidens>(runs, add_run, [&](int row, int v, Vec dots) {
        const Scale* scales = (const Scale*)(chunk.tiles[b + v / kVecsPerPanel] + scales_at);
        float* to = scores + row * kKeysPerChunk + v * kLanes;
        const Vec own = Codes::product(dots, q[row], Codes::kKeyBits) * load(scales + v % kVecsPerPanel * kLanes);
        store(to, first_dim ? own + load(to) : own);
      });
    });
  }

  // A run may take two blocks. Past the last block the weights are zero.
  template <int Height>
  static NO_INLINE void add_rows(const Workspace& w, const Chunk& chunk, int first_row) {
    constexpr int kBlocksPerRun = kCodesPerRun / kPanel;
    const Left* weights = w.weights<Left>() + first_row;
    const int runs = (chunk.count + kBlocksPerRun - 1) / kBlocksPerRun;
    for_each_width<tile_width(Height)>(0, w.cache.padded_dim / kPanel, [&](auto width, int first_panel) {
      constexpr int kVecs = width.value * kVecsPerPanel;
      constexpr int kPanelBytes = kPanel * kPanel;
      const size_t at = key_bytes(w.cache.padded_dim) + first_panel / kPanelsPerByte * kPanelBytes;
      constexpr int kBlockBytes = width.value * kPanelBytes / kPanelsPerByte;
      const size_t bytes_read = (key_bytes(w.cache.padded_dim) + value_bytes(first_panel * kPanel)) * kBlocksPerChunk;
      const Rows out = from_corner(w.partial, first_row, first_panel * kPanel);
      const auto add_run = [&](IntVec (&sums)[Height][kVecs], int run) {
        UNROLL for (int part = 0; part < kBlocksPerRun; part++) {
          const int b = run * kBlocksPerRun + part;
          const uint8_t* values = chunk.tiles[b] + at;
          if (first_row == 0) chunk.prefetch<kBlockBytes>(bytes_read + b * kBlockBytes);
          UNROLL for (int word = 0; word < kPanel / kPack; word++) {
            const auto right = [&](int v) {
              const int p = v / kVecsPerPanel;
              const uint8_t* words = values + p / kPanelsPerByte * kPanelBytes + word * kPack * kPanel;
              return Codes::value_word(words + v % kVecsPerPanel * kLanes * kPack, width.value > 1 ? p : first_panel);
            };
            add_word<Multiply>(sums, right, weights->codes + b * kPanel + word * kPack, sizeof *weights);
          }
        }
      };
      sum_runs<Height, kVecs, Codes::kWidens>(runs, add_run, [&](int row, int v, Vec dots) {
        float* to = out.data + row * out.stride + v * kLanes;
        store(to, load(to) + Codes::product(dots, weights[row], Codes::kValueBits));
      });
    });
  }

  static void score(const Workspace& w, const Chunk& chunk) {
    for (int first = 0; first < w.cache.padded_dim; first += kSpan)
      for_each_height(w.rows, [&](auto height, int row) { score_rows<height.value>(w, chunk, row, first); });
  }

  static void add_values(const Workspace& w, const Chunk& chunk) {
    // A value's scale multiplies its weight.
    for (int b = 0; b < chunk.count; b++) {
      const Scale* scales = (const Scale*)(chunk.tiles[b] + code_bytes(w)) + kPanel;
      chunk.prefetch<kScaleBytes>(code_bytes(w) * kBlocksPerChunk + b * kScaleBytes);
      UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
        const Vec seen = select(lanes_of(chunk.seen[b] >> lane), load(scales + lane), Vec{});
        float* weights = w.scores.data + b * kPanel + lane;
        for (int row = 0; row < w.rows; row++, weights += kKeysPerChunk) store(weights, load(weights) * seen);
      }
    }
    const int keys = chunk.count * kPanel;
    Left* weights = w.weights<Left>();
    Codes::round_weights(w.scores, w.rows, keys, weights);
    if (keys % kCodesPerRun)
      for (int row = 0; row < w.rows; row++) memset(weights[row].codes + keys, 0, kPanel * sizeof *weights->codes);
    for_each_height(w.rows, [&](auto height, int row) { add_rows<height.value>(w, chunk, row); });
  }
};

}  // namespace
}  // namespace kvchat
