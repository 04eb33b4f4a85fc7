// Cuts one layer's attention into tasks, and merges the pieces of a task that was split along the keys.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "program.h"

namespace kvchat {
namespace {

constexpr int kRowsPerTask = 256;
constexpr int kTasksPerThread = 4;
constexpr int kFewestBlocksPerPiece = 16;
constexpr int kFewestSpanQueries = 16;  // more than a step has with its guesses
constexpr int kFewestByteRows = 48;

// Some of a segment's queries against one KV head.
struct Job {
  const Segment* segment;
  int first_query;
  int queries;
  int head;
  int first_row;  // among the queries that were given
};

// `tokens` has the token of each query, ascending.
std::vector<Job> cut_into_jobs(const View& segments, const Pass::Indices& tokens, int heads, int most_queries) {
  const auto row_of = [&](int token) { return int(std::lower_bound(tokens.begin(), tokens.end(), token) - tokens.begin()); };
  std::vector<Job> jobs;
  for (const Segment& segment : segments) {
    const int first = row_of(segment.first_query), stop = row_of(segment.first_query + segment.queries);
    for (int head = 0; head < heads; head++) {
      if (segment.head != kEveryHead && segment.head != head) continue;
      for (int row = first; row < stop; row++) {
        const bool goes_on = row > first && tokens[row] == tokens[row - 1] + 1 && jobs.back().queries < most_queries;
        if (goes_on) jobs.back().queries++;
        else jobs.push_back({&segment, int(tokens[row]) - segment.first_query, 1, head, row});
      }
    }
  }
  return jobs;
}

// Keys and values are rounded anew for each job, which pays only if enough rows share them.
Rounding rounding_for(const Job& job, int group, Rounding allowed) {
  const int rows = job.queries * group;
  if (job.segment->queries < kFewestSpanQueries || rows < kManyRows) return Rounding::none;
  return rows < kFewestByteRows ? std::min(allowed, Rounding::shorts) : allowed;
}

// Where pieces begin, and where the last ends. They double in size after each `per_size`. The places do not depend on
// the number of blocks. So without a window, a token gets the very same sums whether or not guesses follow it.
std::vector<int> cut_into_pieces(int blocks, int per_size) {
  std::vector<int> edges = {0};
  do {
    const int size = per_size > 1 ? kFewestBlocksPerPiece << (edges.size() - 1) / per_size : blocks;
    edges.push_back(std::min(edges.back() + size, blocks));
  } while (edges.back() < blocks);
  return edges;
}

// Joins the pieces of one row, `distance` floats apart, by their top scores.
void merge_row(float* partial, int pieces, size_t distance, int dim, int padded_dim, bool partly, float* out) {
  float top = partial[padded_dim];
  float total = 0;
  for (int i = 1; i < pieces; i++) top = std::max(top, partial[i * distance + padded_dim]);
  for (int i = 0; i < pieces; i++) {
    float* own = partial + i * distance;
    own[padded_dim] = pieces == 1 ? 1 : std::exp2(own[padded_dim] - top);  // now its weight
    total += own[padded_dim] * own[padded_dim + 1];
    if (i == 0) for (int d = 0; d < dim; d++) own[d] *= own[padded_dim];
    else for (int d = 0; d < dim; d++) partial[d] += own[padded_dim] * own[d];
  }
  const float scale = total == 0 ? 0 : 1 / total;
  for (int d = 0; d < dim; d++) out[d] = partial[d] * scale;
  if (partly) out[dim] = total == 0 ? -__FLT_MAX__ : top / kLog2E + std::log(total);
}

// Each job finds its own greatest weights, since several may share a head.
class Weights {
 public:
  Weights(const Weighed& wanted, int first_head, const std::vector<Job>& jobs)
      : wanted_(wanted), first_head_(first_head), jobs_(jobs), stride_(wanted.count + kPanel + kKeysPerChunk) {
    if (wanted.out) found_.resize(jobs.size() * stride_);
    for (const Job& job : jobs)
      require(first_row(job) < 0 || first_row(job) + wanted.count <= int64_t(job.segment->blocks.size()) * kPanel,
              "a weighed row is outside its head");
  }

  void ask(int index, Attention& task) {
    const int first = first_row(jobs_[index]);
    if (first < 0) return;
    task.first_weighed = first / kPanel;
    task.stop_weighed = divide_up(first + wanted_.count, kPanel);
    task.greatest = found_.data() + index * stride_;
  }

  void collect() const {
    for (size_t index = 0; index < jobs_.size(); index++) {
      const int first = first_row(jobs_[index]);
      if (first < 0) continue;
      const float* found = found_.data() + index * stride_ + first % kPanel;
      float* out = wanted_.out + size_t(first_head_ + jobs_[index].head) * wanted_.count;
      for (int row = 0; row < wanted_.count; row++) out[row] = std::max(out[row], std::exp2(found[row]));
    }
  }

 private:
  int64_t first_row(const Job& job) const { return wanted_.out ? wanted_.first_rows[first_head_ + job.head] : -1; }

  const Weighed& wanted_;
  const int first_head_;
  const std::vector<Job>& jobs_;
  const size_t stride_;
  std::vector<float> found_;
};

}  // namespace

void Program::attention(const Pass& pass, const Place& place, Value q, const float* sinks, Value out) {
  const Cache& cache = place.cache;
  const int layer = place.layer;
  const View& segments = pass.groups[place.group].views[place.view];
  const Weighed unweighed;
  const Weighed& weighed = q.outputs_only ? unweighed : pass.groups[place.group].weighed;
  const int dim = cache.head_dim;
  const int padded_dim = padded_head_dim(cache.format, dim);
  const int group = q.width / dim / cache.heads;
  const bool partly = out.width > q.width;

  Pass::Indices all(q.outputs_only ? 0 : pass.tokens.size());
  std::iota(all.begin(), all.end(), 0);
  const int queries_per_job = std::max(1, kRowsPerTask / group);
  std::vector<Job> jobs = cut_into_jobs(segments, q.outputs_only ? pass.outputs : all, cache.heads, queries_per_job);
  int max_blocks = 0;
  int max_rows = 0;
  for (const Job& job : jobs) {
    max_blocks = std::max<int>(max_blocks, job.segment->blocks.size());
    max_rows = std::max(max_rows, job.queries * group);
  }
  if (jobs.empty()) return;
  // In a prefill, the jobs of one head share their keys.
  if (max_rows > group) std::stable_sort(jobs.begin(), jobs.end(), [](Job a, Job b) { return a.head < b.head; });

  // Too few jobs would leave threads idle, so each task then takes only a piece of the keys. A step counts as one job
  // for each head, whatever its batch and its guesses.
  const int counted_jobs = queries_covered(segments) < kManyRows ? cache.heads : jobs.size();
  const bool stays_whole = pool_.threads() == 1 || weighed.out;
  const int wanted = stays_whole ? 1 : divide_up(kTasksPerThread * pool_.threads(), counted_jobs);
  const std::vector<int> edges = cut_into_pieces(max_blocks, wanted);
  const int pieces = edges.size() - 1;
  const size_t partial_size = max_rows * (padded_dim + kPanel);
  for (Buffer& scratch : scratch_) scratch.reserve(partial_size + attention_scratch(max_rows, padded_dim));
  if (pieces > 1) shared_scratch_.reserve(jobs.size() * pieces * partial_size);
  std::vector<std::atomic<int>> finished(jobs.size());
  Weights weights(weighed, layer * cache.heads, jobs);

  const auto merge = [&](const Job& job, float* partial) {
    for (int row = 0; row < job.queries * group; row++) {
      float* to = out.row(job.first_row + row / group);
      merge_row(partial + row * (padded_dim + kPanel), pieces, partial_size, dim, padded_dim, partly,
                to + (job.head * group + row % group) * (dim + partly));
    }
  };

  parallel(jobs.size() * pieces, [&](int task, int thread) {
    const int index = task / pieces;
    const int piece = task % pieces;
    const Job& job = jobs[index];
    const Segment& segment = *job.segment;
    const int blocks = segment.blocks.size();
    const size_t masked = blocks - segment.first_masked;
    const size_t head_stride = segment.mask_heads == 1 ? 0 : segment.queries * masked;
    float* scratch = scratch_[thread].data();
    float* partials = pieces == 1 ? scratch : shared_scratch_.data() + index * pieces * partial_size;
    Attention own{cache.head(layer, job.head),
                  {q.row(job.first_row) + job.head * group * dim, q.stride},
                  job.queries, group, dim,
                  segment.blocks.data(), blocks, edges[piece], std::min(edges[piece + 1], blocks),
                  segment.first_masked,
                  segment.mask.data() + job.head * group * head_stride + job.first_query * masked,
                  head_stride, masked,
                  rounding_for(job, group, allowed_rounding()),
                  scratch + partial_size, partials + piece * partial_size};
    if (sinks && piece == 0) own.sinks = sinks + job.head * group;
    weights.ask(index, own);
    kernels.attend(own);
    if (++finished[index] == pieces) merge(job, partials);
  });
  weights.collect();
}

}  // namespace kvchat
