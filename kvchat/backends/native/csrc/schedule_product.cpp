// Cuts a linear operation into tasks: first rounding its activations, then bands of rows against strips of panels.
#include <algorithm>
#include <cstring>

#include "program.h"

namespace kvchat {
namespace {

constexpr int kActivationBytesPerTask = 256 << 10;  // stays in L2 while the weights stream past
constexpr int kBandMultiple = 6;                    // so that a band is whole tiles in every variant
constexpr int kRowsRoundedTogether = 8;
static_assert(kMaxBand % kBandMultiple == 0);

// Whether two quantised matrices can share their rounded activations.
bool round_alike(const Matrix& a, const Matrix& b) {
  if (a.format != b.format) return false;
  if (is_blocks(a.format)) return true;
  if (a.group != b.group) return false;
  if (!a.balance || !b.balance) return a.balance == b.balance;
  return memcmp(a.balance, b.balance, a.inputs * sizeof(float)) == 0;
}

std::vector<Strip> cut_into_strips(int first_panel, int end_panel, int width) {
  const int whole = (end_panel - first_panel) / width;
  const int rest = (end_panel - first_panel) % width;
  std::vector<Strip> strips;
  for (int index = 0; index < whole; index++) strips.push_back({first_panel + index, width, whole});
  if (rest) strips.push_back({end_panel - rest, rest, 1});
  return strips;
}

// The last of some things in order whose `start` is at most this.
template <class T>
const T& holder_of(const std::vector<T>& all, int T::*start, int index) {
  return *--std::upper_bound(all.begin(), all.end(), index, [=](int at, const T& each) { return at < each.*start; });
}

// One share's tasks.
struct Job {
  int first_task;
  int first_product;
  const Share* share;
  int band;
  const std::vector<Linear::Task>* tasks;  // for each band
};

}  // namespace

// A product's rows, in each form that its weights read.
struct Program::Operand {
  Rows floats;
  Spans spans;
  Run* rounded;  // [rounding][row][run]
  size_t rows, runs;

  Run* runs_of(int rounding, int row) const { return rounded + (rounding * rows + row) * runs; }
};

Linear::Linear(const std::vector<Matrix>& matrices, std::optional<Gate> gate, int threads) : gate(gate) {
  require(!matrices.empty(), "a product needs a matrix");
  require(!gate || (matrices.size() == 2 && matrices[0].outputs == matrices[1].outputs),
          "a gated product has two equal parts");
  inputs = matrices[0].inputs;
  for (const Matrix& matrix : matrices) {
    require(matrix.inputs == inputs, "a matrix does not fit its input");
    const bool is_up = gate && !parts.empty();  // it goes into the gate's columns, in the gate's tasks
    parts.push_back({matrix, is_up ? 0 : outputs, matrix.scales ? find_rounding(matrix) : -1});
    if (!is_up) outputs += matrix.outputs;
  }
  // The pool gives each thread a range of the tasks, so each such range has an equal share of every matrix.
  for (int width = 1; width <= kMaxStrip; width *= 2)
    for (int thread = 0; thread < threads; thread++)
      for (size_t part = 0; part < (gate ? 1 : parts.size()); part++) {
        const int64_t panels = divide_up(matrices[part].outputs, kPanel);
        for (Strip strip : cut_into_strips(panels * thread / threads, panels * (thread + 1) / threads, width))
          tasks[width].push_back({int(part), strip});
      }
}

int Linear::find_rounding(const Matrix& matrix) {
  for (size_t index = 0; index < roundings.size(); index++)
    if (round_alike(roundings[index], matrix)) return index;
  roundings.push_back(matrix);
  return roundings.size() - 1;
}

bool Linear::rounds_like(const Linear& other) const {
  return std::equal(roundings.begin(), roundings.end(), other.roundings.begin(), other.roundings.end(), round_alike);
}

Spans Program::round_to_spans(Rows x, int rows, int width) {
  spans_.resize(std::max<size_t>(spans_.size(), rows * divide_up(width, kSpan)));
  parallel(divide_up(rows, kRowsRoundedTogether), [&](int task, int) {
    const int row = task * kRowsRoundedTogether;
    const int count = std::min(kRowsRoundedTogether, rows - row);
    kernels.round_spans({x.data + row * x.stride, x.stride}, count, width, &spans_[row], rows);
  });
  return {spans_.data(), size_t(rows)};
}

Program::Operand Program::prepare(const std::vector<Share>& shares, Rows x, Spread spread) {
  const int inputs = shares[0].linear->inputs;
  const size_t rows = shares.back().first_row + shares.back().rows;
  Operand operand{x, {}, nullptr, rows, size_t(divide_up(inputs, kRun))};
  size_t roundings = 0;
  int most_exact_rows = 0;
  for (const Share& share : shares) {
    roundings = std::max(roundings, share.linear->roundings.size());
    for (const Linear::Part& part : share.linear->parts)
      if (part.rounding < 0) most_exact_rows = std::max(most_exact_rows, share.rows);
  }
  shared_scratch_.reserve(roundings * operand.rows * operand.runs * sizeof(Run) / sizeof(float));
  operand.rounded = reinterpret_cast<Run*>(shared_scratch_.data());
  const bool copies_floats = spread.rows && most_exact_rows;
  if (copies_floats) operand.floats = spread_rows_.rows(operand.rows, inputs);

  if (roundings || copies_floats) for_each_row(operand.rows / spread.copies, [&](int input) {
    const float* source = x.data + input * x.stride;
    int done = -1;  // a row that has been rounded as most experts want it
    for (int copy = 0; copy < spread.copies; copy++) {
      const int row = spread.rows ? spread.rows[input * spread.copies + copy] : input;
      const Linear& linear = *holder_of(shares, &Share::first_row, row).linear;
      if (copies_floats) std::copy_n(source, inputs, operand.floats.data + row * operand.floats.stride);
      for (size_t index = 0; index < linear.roundings.size(); index++) {
        Run* to = operand.runs_of(index, row);
        if (linear.is_like_first && done >= 0) std::copy_n(operand.runs_of(index, done), operand.runs, to);
        else kernels.round_row(linear.roundings[index], source, to);
      }
      if (linear.is_like_first) done = row;
    }
  });
  if (most_exact_rows >= kManyRows && allowed_rounding() != Rounding::none)
    operand.spans = round_to_spans(operand.floats, operand.rows, inputs);
  return operand;
}

void Program::multiply(const std::vector<Share>& shares, Rows x, Spread spread, Rows residual, Rows out) {
  if (shares.empty() || shares[0].rows == 0) return;
  const Operand operand = prepare(shares, x, spread);
  std::vector<Product> products;
  std::vector<Job> jobs;
  products.reserve(shares.size() * shares[0].linear->parts.size());
  jobs.reserve(shares.size());
  int task_count = 0;
  size_t scratch_bytes = 0;
  for (const Share& share : shares) {
    const Linear& linear = *share.linear;
    const Spans spans = share.rows >= kManyRows ? operand.spans : Spans{};
    const int first = products.size();
    for (const Linear::Part& part : linear.parts) {
      const Run* codes = part.rounding < 0 ? nullptr : operand.runs_of(part.rounding, 0);
      const Rows own_out = {out.data + part.column, out.stride};
      Product product{part.matrix, operand.floats, codes, Epilogue::store, {}, own_out, spans};
      if (residual.data) {
        product.epilogue = Epilogue::add;
        product.operand = {residual.data + part.column, residual.stride};
      }
      products.push_back(product);
      scratch_bytes = std::max(scratch_bytes, product_scratch(part.matrix.format, linear.inputs));
    }
    if (linear.gate) {
      products[first].epilogue = linear.gate->gate;
      products[first + 1].epilogue = linear.gate->up;
      products[first + 1].operand = out;
    }

    const size_t row_bytes = linear.roundings.empty() ? linear.inputs * sizeof(float) : operand.runs * sizeof(Run);
    const Format format = linear.parts[0].matrix.format;
    const size_t band_bytes = kActivationBytesPerTask * (has_grid(format) ? 3 : 1);  // each band looks the points up
    const int rows_in_l2 = std::clamp<int>(band_bytes / row_bytes, kManyRows, kMaxBand);
    const int max_band = spans.data ? kMaxBand : rows_in_l2;  // spans are one stream, which may come from further away
    const int band = round_up(divide_up(share.rows, divide_up(share.rows, max_band)), kBandMultiple);
    const auto& tasks = linear.tasks[kernels.strip_width(format, share.rows)];
    jobs.push_back({task_count, first, &share, band, &tasks});
    task_count += divide_up(share.rows, band) * tasks.size();
  }

  for (Buffer& scratch : scratch_) scratch.reserve(scratch_bytes / sizeof(float));
  parallel(task_count, [&](int index, int thread) {
    const Job& job = holder_of(jobs, &Job::first_task, index);
    const int own_index = index - job.first_task;
    const int tasks_per_band = job.tasks->size();
    const Linear::Task& task = (*job.tasks)[own_index % tasks_per_band];
    const int done = own_index / tasks_per_band * job.band;
    const int height = std::min(job.band, job.share->rows - done);
    const int parts = job.share->linear->gate ? 2 : 1;
    for (int part = task.part; part < task.part + parts; part++) {
      const Product& product = products[job.first_product + part];
      kernels.multiply(product, job.share->first_row + done, height, task.strip, scratch_[thread].data());
    }
  });
}

}  // namespace kvchat
