// A recorded list of operations, replayed on any Pass in one call.
// Shapes are checked while recording, and tokens and slots before each replay.
#pragma once

#include <algorithm>
#include <chrono>
#include <map>
#include <memory>
#include <optional>

#include "pass.h"
#include "pool.h"

namespace kvchat {

inline int divide_up(int n, int by) { return (n + by - 1) / by; }
inline int round_up(int n, int to) { return divide_up(n, to) * to; }
inline size_t stride_for(int width) { return round_up(width, kPanel) | kPanel; }  // odd lines spread over cache sets

struct Vector {
  const float* data;
  int size;
};

// [tile][layer][head]: all that a slot holds is close together, so memory is touched as slots are used.
// In a pool, a tile has a single head's rows, and any head may use it.
struct Cache {
  Format format;
  int layers;
  int heads;
  int head_dim;
  int tiles;
  uint8_t* data;
  size_t tile_stride;
  size_t head_bytes;  // 0 in a pool

  bool is_pool() const { return head_bytes == 0; }

  HeadCache head(int layer, int index) const {
    uint8_t* first_tile = data + (size_t(layer) * heads + index) * head_bytes;
    return {format, padded_head_dim(format, head_dim), first_tile, tile_stride};
  }
};

// Floats that grow on demand and start on a cache line.
class Buffer {
 public:
  void reserve(size_t floats) {
    if (floats > lines_.size() * kPanel) lines_ = std::vector<Line>((floats + kPanel - 1) / kPanel);
  }
  Rows rows(size_t count, int width) {
    reserve(count * stride_for(width));
    return {data(), stride_for(width)};
  }
  float* data() { return reinterpret_cast<float*>(lines_.data()); }

 private:
  struct alignas(64) Line { float values[kPanel]; };
  std::vector<Line> lines_;
};

// [rows, width] floats, where the rows are a pass's tokens or, once selected, its outputs.
struct Value {
  Buffer* buffer;
  int width;
  size_t stride;
  bool outputs_only;

  Rows rows() const { return {buffer->data(), stride}; }
  float* row(int index) const { return buffer->data() + index * stride; }
  int count(const Pass& pass) const { return outputs_only ? pass.outputs.size() : pass.tokens.size(); }
};

// The recorder's handle on a value. Once the last handle is gone, later operations reuse its buffer.
struct Activation : Value {
  std::shared_ptr<Buffer> lease;
};

// The epilogues of a gated product's two parts.
struct Gate {
  Epilogue gate, up;
};

// Matrices that read the same input, each in its own format. Their outputs lie side by side.
// With a gate, they are the gate and the up projection, and the result is its function of the first times the second.
struct Linear {
  struct Part {
    Matrix matrix;
    int column;    // of its first output
    int rounding;  // an index into roundings, or -1 if it is exact
  };
  struct Task {
    int part;
    Strip strip;
  };

  Linear(const std::vector<Matrix>& matrices, std::optional<Gate> gate, int threads);
  int find_rounding(const Matrix& matrix);
  bool rounds_like(const Linear& other) const;

  std::optional<Gate> gate;
  int inputs = 0;
  int outputs = 0;
  std::vector<Part> parts;
  std::vector<Task> tasks[kMaxStrip + 1];  // for each width of strip
  std::vector<Matrix> roundings;  // one matrix for each way in which the input must be rounded
  bool is_like_first = false;     // of a layer's experts: whether it rounds as the first does
};

// Consecutive rows of a product, and the weights that they meet. A dense product has one share; else each expert has.
struct Share {
  const Linear* linear;
  int first_row;
  int rows;
};

// The rows of a product that each row of its input becomes: [input][copies]. Without a list, they are the same.
struct Spread {
  const int* rows = nullptr;
  int copies = 1;
};

// ExpertsSpec in config.py, and its weights.
struct Experts {
  std::vector<Linear> gate_up;
  std::vector<Linear> down;
  int chosen;
  bool renormalises;
  bool sigmoid;
  const float *bias, *scales;  // or null
  float scale;
};

// A recurrent layer's convolution, and its StatePlace in states.py.
struct Recurrence {
  const float* taps;
  int kernel, channels;
  size_t first_state, first_input;
};

// DeltaSpec in config.py, and its weights.
struct DeltaNet : Recurrence {
  int key_heads, value_heads, key_dim, value_dim;
  bool tiles_heads;
  const float *rates, *biases, *norm;
  float eps;
};

// Where a layer's keys and values are.
struct Place {
  Cache cache;
  int group;  // of a pass
  int layer;  // within the cache
  int view;   // among the group's
};

class Program {
 public:
  using Step = std::function<void(const Pass&)>;

  // With `in_float32`, neither exact weights nor a cache of floats are ever multiplied as integers.
  Program(Pool& pool, const Kernels& kernels, bool in_float32)
      : kernels(kernels), pool_(pool), in_float32_(in_float32), scratch_(pool.threads()) {}

  void place(int number, const Place& place);
  // Leaves one operation to whoever runs the program. Its OnCall runs on the calling thread, and may throw.
  Activation call_back(int number, const Activation& x, int width);
  using OnCall = std::function<void(int number, int rows, Value in, Value out)>;

  // Copies `result` to `out`, [rows][width]. `interrupted` is asked many times a second, on the
  // calling thread; returns false if it said yes.
  bool run(const Pass& pass, const Activation& result, float* out, const std::function<bool()>& interrupted,
           const OnCall& on_call);

  // The rest is for operations.cpp.

  const Kernels& kernels;
  int threads() const { return pool_.threads(); }
  Value own(const Activation& x) const;
  std::optional<Value> own(const Activation* x) const { return x ? std::optional(own(*x)) : std::nullopt; }
  Place place_of(int layer) const;
  bool has_quantized_weights = false;
  void check(Step check) { checks_.push_back(check); }  // it runs before the first step

  // Two ways to record a step: it fills its whole result, or one row.
  Activation record(int width, bool outputs_only, std::function<void(const Pass&, Value out)> fill);

  template <class Fill>
  Activation by_row(int width, bool outputs_only, Fill fill) {
    return record(width, outputs_only, [this, fill](const Pass& pass, Value out) {
      for_each_row(out.count(pass), [&](int row) { fill(pass, row, out.row(row)); });
    });
  }

  void multiply(const std::vector<Share>& shares, Rows x, Spread spread, Rows residual, Rows out);
  void mix(const Experts& experts, int tokens, Rows x, Rows scores, Rows residual, Rows out);
  void convolve(const Pass& pass, const Recurrence& layer, Rows x, Rows factors, Rows out);
  void delta_net(const Pass& pass, const DeltaNet& net, Rows x, Rows out);
  void attention(const Pass& pass, const Place& place, Value q, const float* sinks, Value out);

 private:
  void parallel(int tasks, const Pool::Task& task);
  void for_each_row(int rows, const std::function<void(int)>& body);

  Rounding allowed_rounding() const;
  struct Operand;
  Operand prepare(const std::vector<Share>& shares, Rows x, Spread spread);
  Spans round_to_spans(Rows x, int rows, int width);

  Pool& pool_;
  const bool in_float32_;
  std::map<int, Place> places_;  // by a layer's number in the model
  std::vector<Step> checks_;
  std::vector<Step> steps_;
  std::vector<std::shared_ptr<Buffer>> buffers_;
  std::vector<Value> values_;
  std::vector<Buffer> scratch_;  // one for each thread
  Buffer shared_scratch_;
  Buffer spread_rows_, experts_inner_, experts_results_;
  std::vector<Span> spans_;

  const std::function<bool()>* interrupted_ = nullptr;
  const OnCall* on_call_ = nullptr;
  std::chrono::steady_clock::time_point next_poll_;
  std::atomic<bool> cancelled_{false};
};

}  // namespace kvchat
