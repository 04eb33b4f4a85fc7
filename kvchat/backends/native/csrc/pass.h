// The inputs of one replay: tokens, where they are written, and the blocks that attention reads.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <vector>

#include "kernels.h"

namespace kvchat {

inline void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

// Consecutive queries that read the same slots.
struct Segment {
  int first_query;
  int queries;
  std::vector<Block> blocks;
  int first_masked;
  int mask_heads;
  std::vector<uint16_t> mask;  // as in Attention
};

// Tokens whose queries the caller wants, and where they go.
struct Observed {
  std::vector<int64_t> rows;
  float* out = nullptr;  // [layers][rows][width]
  size_t layers = 0;
  size_t width = 0;
};

struct Pass {
  using Indices = std::vector<int64_t>;
  Indices tokens, positions, slots, outputs;  // a slot of -1 is not written
  std::vector<std::vector<Segment>> views;
  Observed observed;
  int64_t top_token = -1;
  int64_t top_slot = -1;

  Pass(Indices tokens, Indices positions, Indices slots, Indices outputs, int views);

  // The next `queries` tokens read `keys`. The mask, [heads][queries][masked], covers the last
  // `masked` keys; the others are visible to all.
  void add_segment(int view, int queries, const int64_t* keys, size_t key_count, const bool* mask, int heads,
                   size_t masked);

  void observe(Observed wanted);
  int queries_covered(int view) const;
};

}  // namespace kvchat
