#include "program.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace kvchat {
namespace {

constexpr auto kPollInterval = std::chrono::milliseconds(50);
constexpr int kRowsPerTask = 2;

void copy_observed(const Observed& observed, int layer, Value q) {
  const size_t count = observed.rows.size();
  for (size_t i = 0; i < count; i++)
    memcpy(observed.out + (layer * count + i) * q.width, q.row(observed.rows[i]), q.width * sizeof(float));
}

}  // namespace

Activation Program::allocate(int width, bool outputs_only) {
  auto idle = std::find_if(buffers_.begin(), buffers_.end(), [](auto& buffer) { return buffer.use_count() == 1; });
  const auto buffer = idle != buffers_.end() ? *idle : buffers_.emplace_back(std::make_shared<Buffer>());
  const size_t stride = round_up(width, kPanel) | kPanel;  // an odd number of lines spreads rows over cache sets
  return {values_.emplace_back(Value{buffer.get(), width, stride, outputs_only}), buffer};
}

Value Program::own(const Activation& x) const {
  require(std::count(buffers_.begin(), buffers_.end(), x.lease), "an activation belongs to another program");
  return x;
}

void Program::check_cache(const Cache& cache, int group, int layer) {
  require(layer >= 0 && layer < cache.layers, "the cache has no such layer");
  checks_.push_back([=](const Pass& pass) {
    require(size_t(group) < pass.groups.size(), "the pass leaves out a cache");
    require(pass.groups[group].top_slot < int64_t(cache.tiles) * kPanel, "a slot is outside the cache");
  });
}

void Program::parallel(int tasks, const Pool::Task& task) {
  pool_.run(tasks, [&](int index, int thread) {
    if (cancelled_.load(std::memory_order_relaxed)) return;
    task(index, thread);
    if (thread != 0 || index % 4 != 0 || std::chrono::steady_clock::now() < next_poll_) return;
    if ((*interrupted_)()) cancelled_ = true;
    next_poll_ = std::chrono::steady_clock::now() + kPollInterval;
  });
}

void Program::for_each_row(int rows, const std::function<void(int)>& body) {
  parallel(divide_up(rows, kRowsPerTask), [&](int task, int) {
    for (int row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask); row++) body(row);
  });
}

Activation Program::embed(const Matrix& table) {
  const Activation result = allocate(table.inputs, false);
  checks_.push_back([=](const Pass& pass) { require(pass.top_token < table.outputs, "a token id is out of range"); });
  steps_.push_back([this, table, out = Value(result)](const Pass& pass) {
    for_each_row(out.count(pass), [&](int row) { kernels_.unpack_row(table, pass.tokens[row], out.row(row)); });
  });
  return result;
}

Activation Program::angles(Vector frequencies, float scale) {
  const Activation result = allocate(2 * frequencies.size, false);
  steps_.push_back([this, frequencies, scale, out = Value(result)](const Pass& pass) {
    for_each_row(out.count(pass), [&](int row) {
      for (int i = 0; i < frequencies.size; i++) {
        const float angle = float(pass.positions[row]) * frequencies.data[i];
        out.row(row)[i] = frequencies.data[i] == 0 ? 1 : std::cos(angle) * scale;
        out.row(row)[frequencies.size + i] = std::sin(angle) * scale;
      }
    });
  });
  return result;
}

Activation Program::norm(const Activation& x, Vector weight, float eps, const Activation* residual) {
  require(weight.size == x.width, "a norm's weight does not fit its input");
  require(!residual || (residual->width == x.width && residual->outputs_only == x.outputs_only),
          "a residual does not fit the norm");
  const Activation result = allocate(x.width, x.outputs_only);
  const auto added = residual ? std::optional(own(*residual)) : std::nullopt;
  steps_.push_back([this, weight, eps, added, in = own(x), out = Value(result)](const Pass& pass) {
    for_each_row(in.count(pass), [&](int row) {
      float* to = out.row(row);
      kernels_.norm(in.row(row), weight.data, eps, in.width, to);
      if (added) std::transform(to, to + in.width, added->row(row), to, std::plus());
    });
  });
  return result;
}

Activation Program::scale(const Activation& x, float factor, float growth, int period) {
  require(!x.outputs_only && period > 0, "a gain needs each token's position, and a period");
  const Activation result = allocate(x.width, false);
  steps_.push_back([=, in = own(x), out = Value(result)](const Pass& pass) {
    for_each_row(in.count(pass), [&](int row) {
      const float gain = factor * (1 + growth * std::log1p(float(std::max<int64_t>(pass.positions[row], 0) / period)));
      std::transform(in.row(row), in.row(row) + in.width, out.row(row), [=](float each) { return each * gain; });
    });
  });
  return result;
}

Activation Program::cap(const Activation& x, float limit) {
  const Activation result = allocate(x.width, x.outputs_only);
  steps_.push_back([this, limit, in = own(x), out = Value(result)](const Pass& pass) {
    const auto capped = [=](float each) { return limit * std::tanh(each / limit); };
    for_each_row(in.count(pass), [&](int row) {
      std::transform(in.row(row), in.row(row) + in.width, out.row(row), capped);
    });
  });
  return result;
}

Activation Program::linear(const Activation& x, const std::vector<Matrix>& matrices, const Activation* residual,
                           Gate gate) {
  const Linear linear(matrices, gate, pool_.threads());
  require(linear.inputs == x.width, "a matrix does not fit its input");
  require(!residual ||
              (!linear.gated && residual->width == linear.outputs && residual->outputs_only == x.outputs_only),
          "a residual does not fit the product");
  const Activation result = allocate(linear.outputs, x.outputs_only);
  const auto added = residual ? std::optional(own(*residual)) : std::nullopt;
  steps_.push_back([this, linear, added, in = own(x), out = Value(result)](const Pass& pass) {
    multiply(linear, in.count(pass), in.rows(), added ? added->rows() : Rows{}, out.rows());
  });
  return result;
}

Activation Program::rotate_and_store(const Activation& qkv, const Activation* angles, const Cache& cache, int group,
                                     int layer, std::optional<Vector> q_norm, std::optional<Vector> k_norm, float eps) {
  const int dim = cache.head_dim;
  const int kv_width = cache.heads * dim;
  const int q_width = qkv.width - 2 * kv_width;
  require(!qkv.outputs_only && q_width > 0 && q_width % kv_width == 0,
          "queries, keys and values do not fit the cache");
  require(!angles || (!angles->outputs_only && angles->width == dim), "the angles do not fit the heads");
  require((!q_norm || q_norm->size == dim) && (!k_norm || k_norm->size == dim), "a norm does not fit the heads");
  check_cache(cache, group, layer);
  const auto turn = angles ? std::optional(own(*angles)) : std::nullopt;
  Activation result = allocate(q_width + kv_width, false);  // the keys are rotated beside the queries
  steps_.push_back([=, in = own(qkv), out = Value(result)](const Pass& pass) {
    for_each_row(in.count(pass), [&](int row) {
      const int64_t slot = pass.groups[group].slots[row];
      for (int at = 0; at < q_width + kv_width; at += dim) {
        float* head = out.row(row) + at;
        const auto& weight = at < q_width ? q_norm : k_norm;
        if (weight) kernels_.norm(in.row(row) + at, weight->data, eps, dim, head);
        else memcpy(head, in.row(row) + at, dim * sizeof(float));
        if (turn) kernels_.rotate(head, turn->row(row), dim);
        if (at < q_width || slot < 0) continue;
        const float* value = in.row(row) + at + kv_width;
        kernels_.store(cache.head(layer, (at - q_width) / dim), slot, head, value, dim);
      }
    });
  });
  result.width = q_width;
  return result;
}

Activation Program::attend(const Activation& q, const Cache& cache, int group, int layer, int view, bool partly) {
  require(!q.outputs_only && q.width % (cache.heads * cache.head_dim) == 0, "the queries do not fit the cache");
  check_cache(cache, group, layer);
  checks_.push_back([group, view, heads = q.width / cache.head_dim](const Pass& pass) {
    const auto& views = pass.groups[group].views;
    require(size_t(view) < views.size(), "there is no such view");
    require(queries_covered(views[view]) == int(pass.tokens.size()), "a view leaves out some tokens");
    for (const Segment& segment : views[view])
      require(segment.mask_heads == 1 || segment.mask_heads == heads, "a mask does not fit the heads");
  });
  checks_.push_back([group, layer, width = size_t(q.width)](const Pass& pass) {
    const Observed& observed = pass.groups[group].observed;
    require(observed.rows.empty() || (size_t(layer) < observed.layers && observed.width == width),
            "the observed queries do not fit their array");
  });
  const Activation result = allocate(q.width + (partly ? q.width / cache.head_dim : 0), false);
  steps_.push_back([=, in = own(q), out = Value(result)](const Pass& pass) {
    copy_observed(pass.groups[group].observed, layer, in);
    attention(pass.groups[group].views[view], in, cache, layer, out);
  });
  return result;
}

Activation Program::select_outputs(const Activation& x) {
  require(!x.outputs_only, "the outputs are already selected");
  const Activation result = allocate(x.width, true);
  steps_.push_back([in = own(x), out = Value(result)](const Pass& pass) {
    for (int row = 0; row < out.count(pass); row++)
      memcpy(out.row(row), in.row(pass.outputs[row]), in.width * sizeof(float));
  });
  return result;
}

Activation Program::call(int number, const Activation& x, int width) {
  require(width > 0, "a call's result is empty");
  const Activation result = allocate(width, x.outputs_only);
  steps_.push_back([this, number, in = own(x), out = Value(result)](const Pass& pass) {
    (*on_call_)(number, in.count(pass), in, out);
  });
  return result;
}

bool Program::run(const Pass& pass, const Activation& result, float* out, const std::function<bool()>& interrupted,
                  const OnCall& on_call) {
  std::lock_guard lock(pool_.in_use);
  const Value last = own(result);
  for (const Step& check : checks_) check(pass);
  for (const Value& value : values_) value.buffer->reserve(value.count(pass) * value.stride);
  interrupted_ = &interrupted;
  on_call_ = &on_call;
  next_poll_ = std::chrono::steady_clock::now() + kPollInterval;
  cancelled_ = false;
  for (const Step& step : steps_) {
    step(pass);
    if (cancelled_) return false;
  }
  for (int row = 0; row < last.count(pass); row++)
    memcpy(out + size_t(row) * last.width, last.row(row), last.width * sizeof(float));
  return true;
}

}  // namespace kvchat
