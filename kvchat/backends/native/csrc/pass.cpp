#include "pass.h"

#include <algorithm>

namespace kvchat {
namespace {

constexpr int kQueriesPerSegment = 64;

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

// The lanes from `first` to `stop`, as far as they lie in a tile.
uint16_t lanes_between(int first, int stop) {
  const auto below = [](int lane) { return (1u << std::clamp(lane, 0, kPanel)) - 1; };
  return below(stop) & ~below(first);
}

// The queries are a head's rows from `start` to `stop`. The blocks that all of them see come first.
void fill_causally(Segment& segment, const int32_t* pages, int page_size, int start, int stop, int window) {
  const int oldest = std::max(start + 1 - window, 0);
  const auto block_at = [&](int row) {
    const int first = std::max(oldest - row, 0);
    const int tile = pages[row / page_size] * (page_size / kPanel) + row % page_size / kPanel;
    return Block{tile, uint8_t(first), uint8_t(std::min(stop - row, kPanel) - first)};
  };
  std::vector<int> edges;
  segment.blocks.reserve((stop - oldest) / kPanel + 2);
  for (int row = oldest / kPanel * kPanel; row < stop; row += kPanel) {
    const bool all_see_it = std::max(row, oldest) >= stop - window && std::min(row + kPanel, stop) <= start + 1;
    if (all_see_it) segment.blocks.push_back(block_at(row));
    else edges.push_back(row);
  }
  segment.first_masked = segment.blocks.size();
  for (int row : edges) segment.blocks.push_back(block_at(row));
  for (int query = start; query < stop; query++)
    for (int row : edges) segment.mask.push_back(lanes_between(query + 1 - window - row, query + 1 - row));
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

void Pass::set_states(const States& states_, std::vector<StateSpan> spans_) {
  const auto is_below = [](int value, int64_t limit) { return value >= 0 && value < limit; };
  int64_t covered = 0;
  for (const StateSpan& span : spans_) {
    require(span.start == covered && span.tokens > 0, "the states' spans do not follow one another");
    covered += span.tokens;
    require(is_below(span.source, states_.row_count) && is_below(span.target, states_.row_count) &&
                is_below(span.seat, states_.seats) && is_below(span.first, kJournal),
            "a span is outside the states");
    const int64_t stream = int64_t(span.replayed) + span.tokens;
    require(is_below(span.replayed, kJournal) && (!span.journals || stream <= kJournal), "a span overruns the journal");
    require(is_below(span.settled, stream + 1) && (!span.settled || span.target != span.source),
            "a span cannot write its state there");
  }
  require(covered == int64_t(tokens.size()), "the states' spans leave out some tokens");
  states = states_;
  spans = std::move(spans_);
}

void Pass::add_group(Indices slots) {
  const int64_t top = checked_top(slots.data(), slots.size(), -1, "a slot to write is outside the cache");
  groups.push_back({std::move(slots), top, {}, {}, {}});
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

void Pass::add_head_pages(const HeadPages& pages, const std::vector<int>& counts, int window) {
  require(pages.page_size > 0 && pages.page_size % kPanel == 0, "a page is not whole tiles");
  require(window >= 0, "a window is negative");
  GroupPass& group = latest();
  View& view = group.views.emplace_back();
  for (int head = 0; head < pages.heads; head++) {
    int first_query = 0;
    for (size_t sequence = 0; sequence < counts.size(); sequence++) {
      const size_t index = head * counts.size() + sequence;
      const int32_t* own = pages.table + index * pages.width;
      const int length = pages.lengths[index];
      const int count = counts[sequence];
      require(count > 0 && count <= int(tokens.size()) - first_query, "a view has more queries than tokens");
      require(count <= length && length <= int64_t(pages.width) * pages.page_size, "a head does not fit its pages");
      const auto [lowest, highest] = std::minmax_element(own, own + (length - 1) / pages.page_size + 1);
      require(*lowest >= 0 && *highest < INT32_MAX / pages.page_size, "a slot to read is outside the cache");
      group.top_slot = std::max(group.top_slot, (*highest + int64_t(1)) * pages.page_size - 1);
      for (int start = length - count; start < length; start += kQueriesPerSegment) {
        const int queries = std::min(kQueriesPerSegment, length - start);
        Segment& segment = view.emplace_back(Segment{first_query, queries, {}, 0, 1, {}, head});
        fill_causally(segment, own, pages.page_size, start, start + queries, window ? window : length);
        first_query += queries;
      }
    }
  }
}

}  // namespace kvchat
