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

}  // namespace

Linear::Linear(const std::vector<Matrix>& matrices, Gate gate, int threads) : gate(gate), gated(gate != Gate::none) {
  require(!matrices.empty(), "a product needs a matrix");
  require(!gated || (matrices.size() == 2 && matrices[0].outputs == matrices[1].outputs),
          "a gated product has two equal parts");
  inputs = matrices[0].inputs;
  for (const Matrix& matrix : matrices) {
    require(matrix.inputs == inputs, "a matrix does not fit its input");
    const bool is_up = gated && !parts.empty();  // it goes into the gate's columns, in the gate's tasks
    parts.push_back({matrix, is_up ? 0 : outputs, matrix.scales ? find_rounding(matrix) : -1});
    if (!is_up) outputs += matrix.outputs;
  }
  // The pool gives each thread a range of the tasks, so each such range has an equal share of every matrix.
  for (int width = 1; width <= kMaxStrip; width *= 2)
    for (int thread = 0; thread < threads; thread++)
      for (size_t part = 0; part < (gated ? 1 : parts.size()); part++) {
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

Spans Program::round_to_spans(Rows x, int rows, int width) {
  spans_.resize(std::max<size_t>(spans_.size(), rows * divide_up(width, kSpan)));
  parallel(divide_up(rows, kRowsRoundedTogether), [&](int task, int) {
    const int row = task * kRowsRoundedTogether;
    const int count = std::min(kRowsRoundedTogether, rows - row);
    kernels.round_spans({x.data + row * x.stride, x.stride}, count, width, &spans_[row], rows);
  });
  return {spans_.data(), size_t(rows)};
}

void Program::multiply(const Linear& linear, int rows, Rows x, Rows residual, Rows out) {
  if (rows == 0) return;
  const size_t runs = divide_up(linear.inputs, kRun);
  shared_scratch_.reserve(linear.roundings.size() * rows * runs * sizeof(Run) / sizeof(float));
  Run* const all_rounded = reinterpret_cast<Run*>(shared_scratch_.data());
  const auto rounded = [&](int rounding) { return all_rounded + rounding * rows * runs; };
  for (size_t index = 0; index < linear.roundings.size(); index++)
    for_each_row(rows, [&](int row) {
      kernels.round_row(linear.roundings[index], x.data + row * x.stride, rounded(index) + row * runs);
    });

  const auto is_exact = [](const Linear::Part& part) { return part.rounding < 0; };
  const bool has_exact = std::any_of(linear.parts.begin(), linear.parts.end(), is_exact);
  const bool in_spans = has_exact && rows >= kManyRows && allowed_rounding() != Rounding::none;
  const Spans spans = in_spans ? round_to_spans(x, rows, linear.inputs) : Spans{};

  std::vector<Product> products;
  for (const Linear::Part& part : linear.parts) {
    const Run* codes = part.rounding < 0 ? nullptr : rounded(part.rounding);
    Product product{part.matrix, x, codes, Epilogue::store, {}, {out.data + part.column, out.stride}, spans};
    if (residual.data) {
      product.epilogue = Epilogue::add;
      product.operand = {residual.data + part.column, residual.stride};
    }
    products.push_back(product);
  }
  if (linear.gated) {
    products[0].epilogue = linear.gate == Gate::gelu ? Epilogue::gelu : Epilogue::silu;
    products[1].epilogue = Epilogue::multiply;
    products[1].operand = out;
  }

  const size_t row_bytes = linear.roundings.empty() ? linear.inputs * sizeof(float) : runs * sizeof(Run);
  const int rows_in_l2 = std::clamp<int>(kActivationBytesPerTask / row_bytes, kManyRows, kMaxBand);
  const int max_band = in_spans ? kMaxBand : rows_in_l2;  // spans are one stream, which may come from further away
  const int band = round_up(divide_up(rows, divide_up(rows, max_band)), kBandMultiple);
  const int strip_width = kernels.strip_width(linear.parts[0].matrix.format, rows);
  const std::vector<Linear::Task>& tasks = linear.tasks[strip_width];
  const int tasks_per_band = tasks.size();
  parallel(divide_up(rows, band) * tasks_per_band, [&](int index, int) {
    const Linear::Task& task = tasks[index % tasks_per_band];
    const int row = index / tasks_per_band * band;
    const int height = std::min(band, rows - row);
    kernels.multiply(products[task.part], row, height, task.strip);
    if (linear.gated) kernels.multiply(products[1], row, height, task.strip);
  });
}

}  // namespace kvchat
