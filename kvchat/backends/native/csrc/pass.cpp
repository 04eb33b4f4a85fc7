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

std::vector<Block> into_blocks(const int64_t* keys, size_t count) {
  std::vector<Block> blocks;
  for (size_t i = 0; i < count; i++) {
    const int lane = keys[i] % kPanel;
    if (i && lane && keys[i] == keys[i - 1] + 1) blocks.back().count++;
    else blocks.push_back({int32_t(keys[i] / kPanel), uint8_t(lane), 1});
  }
  return blocks;
}

}  // namespace

Pass::Pass(Indices tokens_, Indices positions_, Indices outputs_)
    : tokens(std::move(tokens_)), positions(std::move(positions_)), outputs(std::move(outputs_)) {
  require(positions.size() == tokens.size(), "each token needs a position");
  top_token = checked_top(tokens.data(), tokens.size(), 0, "a token id is out of range");
  for (int64_t row : outputs) require(row >= 0 && row < int64_t(tokens.size()), "an output row is out of range");
}

GroupPass& Pass::latest() {
  require(!groups.empty(), "the pass has no group yet");
  return groups.back();
}

void Pass::add_group(Indices slots) {
  require(slots.size() == tokens.size(), "each token needs a slot");
  const int64_t top = checked_top(slots.data(), slots.size(), -1, "a slot to write is outside the cache");
  groups.push_back({std::move(slots), top, {}, {}});
}

void Pass::add_view() { latest().views.emplace_back(); }

void Pass::observe(Observed wanted) {
  for (int64_t row : wanted.rows) require(row >= 0 && row < int64_t(tokens.size()), "an observed row is out of range");
  latest().observed = std::move(wanted);
}

void Pass::add_segment(int queries, const int64_t* keys, size_t key_count, const bool* mask, int heads, size_t masked) {
  GroupPass& group = latest();
  require(!group.views.empty(), "the group has no view yet");
  View& view = group.views.back();
  Segment segment{queries_covered(view), queries, {}, 0, heads, {}};
  require(queries > 0 && queries <= int(tokens.size()) - segment.first_query, "a view has more queries than tokens");
  require(masked <= key_count && heads > 0, "a mask does not fit its keys");
  group.top_slot = std::max(group.top_slot, checked_top(keys, key_count, 0, "a slot to read is outside the cache"));

  segment.blocks = into_blocks(keys, key_count);
  // The mask may begin within a block.
  size_t covered = 0;
  segment.first_masked = segment.blocks.size();
  while (covered < masked) covered += segment.blocks[--segment.first_masked].count;
  for (int row = 0; row < heads * queries; row++) {
    const bool* row_end = mask + (row + 1) * masked;
    ptrdiff_t key = -covered;  // counted from the last
    for (size_t b = segment.first_masked; b < segment.blocks.size(); b++) {
      unsigned bits = 0;
      for (int i = 0; i < segment.blocks[b].count; i++, key++) {
        const bool is_visible = key < -ptrdiff_t(masked) || row_end[key];
        bits |= unsigned(is_visible) << i;
      }
      segment.mask.push_back(bits << segment.blocks[b].first);
    }
  }
  view.push_back(std::move(segment));
}

}  // namespace kvchat
