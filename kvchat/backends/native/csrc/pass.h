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

constexpr int kEveryHead = -1;

// Consecutive queries that read the same slots.
struct Segment {
  int first_query;
  int queries;
  std::vector<Block> blocks;
  int first_masked;
  int mask_heads;
  std::vector<uint16_t> mask;  // as in Attention
  int head = kEveryHead;       // the KV head that reads them
};

// The pages of each KV head of one layer.
struct HeadPages {
  int page_size;
  int heads;
  int width;
  const int32_t* table;    // [head][sequence][width]
  const int32_t* lengths;  // [head][sequence], the new tokens included
};

// Rows whose greatest attention weight the caller wants, and where it goes. Their layers see no window.
struct Weighed {
  std::vector<int64_t> first_rows;  // [layer][head]; -1 for none
  float* out = nullptr;             // [layer][head][count]
  int count = 0;
};

// Tokens whose queries the caller wants, and where they go.
struct Observed {
  std::vector<int64_t> rows;
  float* out = nullptr;  // [layers][rows][width]
  size_t layers = 0;
  size_t width = 0;
};

using View = std::vector<Segment>;

inline int queries_covered(const View& view) { return view.empty() ? 0 : view.back().first_query + view.back().queries; }

// A pass's part in one cache.
struct GroupPass {
  std::vector<int64_t> slots;  // [token], or in a pool [layer][head][token]. A slot of -1 is not written
  int64_t top_slot;
  std::vector<View> views;
  Observed observed;
  Weighed weighed;
};

// As in states.py.
struct States {
  Rows rows, journal;
  int row_count, seats;
};

// Built in order: each later call goes on with the latest group or view.
struct Pass {
  using Indices = std::vector<int64_t>;
  Indices tokens, positions, outputs;
  std::vector<GroupPass> groups;
  States states = {};
  std::vector<StateSpan> spans;  // with a recurrent layer, one for each sequence
  Rows looked_up = {};           // for each token. The stride is its width
  int64_t top_token = -1;

  Pass(Indices tokens, Indices positions, Indices outputs);

  void set_states(const States& states, std::vector<StateSpan> spans);
  void add_group(Indices slots);
  void add_view();
  // The next `queries` tokens read `keys`. The mask, [heads][queries][masked], covers the last
  // `masked` keys; the others are visible to all.
  void add_segment(int queries, const int64_t* keys, size_t key_count, const bool* mask, int heads, size_t masked);
  // A whole view. Each sequence's last `counts` rows are its queries, and read causally. A window of 0 is none.
  void add_head_pages(const HeadPages& pages, const std::vector<int>& counts, int window);
  void observe(Observed wanted);
  void weigh(Weighed wanted) { latest().weighed = std::move(wanted); }

 private:
  GroupPass& latest();
};

}  // namespace kvchat
