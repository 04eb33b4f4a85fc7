#include "pass.h"

#include <algorithm>

namespace kvchat {
namespace {

int64_t checked_top(const int64_t* values, size_t count, int64_t lowest, const char* problem) {
  int64_t top = -1;
  for (size_t i = 0; i < count; i++) {
    require(values[i] >= lowest && values[i] < INT32_MAX, problem);
    top = std::max(top, values[i]);
  }
  return top;
}

void append_blocks(std::vector<Block>& blocks, const int64_t* keys, size_t count) {
  for (size_t i = 0; i < count; i++) {
    const int lane = keys[i] % kPanel;
    if (i && lane && keys[i] == keys[i - 1] + 1) blocks.back().count++;
    else blocks.push_back({int32_t(keys[i] / kPanel), uint8_t(lane), 1});
  }
}

}  // namespace

Pass::Pass(Indices tokens_, Indices positions_, Indices slots_, Indices outputs_, int view_count)
    : tokens(std::move(tokens_)), positions(std::move(positions_)), slots(std::move(slots_)),
      outputs(std::move(outputs_)), views(std::max(view_count, 0)) {
  require(positions.size() == tokens.size() && slots.size() == tokens.size(), "each token needs a position and a slot");
  top_token = checked_top(tokens.data(), tokens.size(), 0, "a token id is out of range");
  top_slot = checked_top(slots.data(), slots.size(), -1, "a slot to write is outside the cache");
  for (int64_t row : outputs) require(row >= 0 && row < int64_t(tokens.size()), "an output row is out of range");
}

void Pass::observe(Observed wanted) {
  for (int64_t row : wanted.rows) require(row >= 0 && row < int64_t(tokens.size()), "an observed row is out of range");
  observed = std::move(wanted);
}

int Pass::queries_covered(int view) const {
  require(view >= 0 && view < int(views.size()), "there is no such view");
  return views[view].empty() ? 0 : views[view].back().first_query + views[view].back().queries;
}

void Pass::add_segment(int view, int queries, const int64_t* keys, size_t key_count, const bool* mask, int heads,
                       size_t masked) {
  Segment segment{queries_covered(view), queries, {}, 0, heads, {}};
  require(queries > 0 && queries <= int(tokens.size()) - segment.first_query, "a view has more queries than tokens");
  require(masked <= key_count && heads > 0, "a mask does not fit its keys");
  top_slot = std::max(top_slot, checked_top(keys, key_count, 0, "a slot to read is outside the cache"));

  append_blocks(segment.blocks, keys, key_count - masked);
  segment.first_masked = segment.blocks.size();
  append_blocks(segment.blocks, keys + key_count - masked, masked);
  for (int row = 0; row < heads * queries; row++)
    for (size_t b = segment.first_masked; b < segment.blocks.size(); b++) {
      unsigned bits = 0;
      for (int i = 0; i < segment.blocks[b].count; i++) bits |= unsigned(*mask++) << i;
      segment.mask.push_back(bits << segment.blocks[b].first);
    }
  views[view].push_back(std::move(segment));
}

}  // namespace kvchat
