#include "program.h"

#include <cstring>

namespace kvchat {
namespace {

constexpr auto kPollInterval = std::chrono::milliseconds(50);
constexpr int kRowsPerTask = 2;

}  // namespace

Activation Program::record(int width, bool outputs_only, std::function<void(const Pass&, Value)> fill) {
  auto idle = std::find_if(buffers_.begin(), buffers_.end(), [](auto& buffer) { return buffer.use_count() == 1; });
  const auto buffer = idle != buffers_.end() ? *idle : buffers_.emplace_back(std::make_shared<Buffer>());
  const Value out = values_.emplace_back(Value{buffer.get(), width, stride_for(width), outputs_only});
  steps_.push_back([=](const Pass& pass) { fill(pass, out); });
  return {out, buffer};
}

Value Program::own(const Activation& x) const {
  require(std::count(buffers_.begin(), buffers_.end(), x.lease), "an activation belongs to another program");
  return x;
}

void Program::place(int number, const Place& place) {
  require(place.layer >= 0 && place.layer < place.cache.layers, "the cache has no such layer");
  places_.insert_or_assign(number, place);
  check([=](const Pass& pass) {
    require(size_t(place.group) < pass.groups.size(), "the pass leaves out a cache");
    const GroupPass& group = pass.groups[place.group];
    const size_t heads = size_t(place.cache.layers) * place.cache.heads;
    require(group.slots.size() == pass.tokens.size() * (place.cache.is_pool() ? heads : 1), "each token needs a slot");
    require(group.top_slot < int64_t(place.cache.tiles) * kPanel, "a slot is outside the cache");
    require(!group.weighed.out || group.weighed.first_rows.size() == heads, "the weighed rows do not fit the heads");
  });
}

Place Program::place_of(int layer) const {
  require(places_.count(layer), "no cache has this layer");
  return places_.at(layer);
}

Rounding Program::allowed_rounding() const {
  if (in_float32_) return Rounding::none;
  return std::min(kernels.useful_rounding, has_quantized_weights ? Rounding::bytes : Rounding::shorts);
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

Activation Program::call_back(int number, const Activation& x, int width) {
  require(width > 0, "a call's result is empty");
  return record(width, x.outputs_only, [this, number, in = own(x)](const Pass& pass, Value out) {
    (*on_call_)(number, in.count(pass), in, out);
  });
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
