// Compiled once for each variant, which KVCHAT_VARIANT names.
#include "attention.h"
#include "multiply.h"
#include "recurrent.h"
#include "scores.h"

namespace kvchat {
namespace {

void norm(const float* x, const float* weight, float eps, int width, float* out) {
  Vec squares = {};
  int i = 0;
  for (; i + kLanes <= width; i += kLanes) squares = fma(load(x + i), load(x + i), squares);
  float total = sum(squares);
  for (; i < width; i++) total += x[i] * x[i];
  const float scale = 1 / __builtin_sqrtf(total / width + eps);
  for (i = 0; i < width; i++) out[i] = x[i] * scale * weight[i];
}

void add_multiple(const float* x, float factor, int width, float* out) {
  for (int i = 0; i < width; i++) out[i] += x[i] * factor;
}

void gate(const float* x, const float* gates, bool is_gelu, int width, float* out) {
  for_each_vector(width, [&](int i, int count) {
    const Vec own = load_first(x + i, count), by = load_first(gates + i, count);
    store_first(out + i, is_gelu ? own * gelu(by) : times_sigmoid(own, by), count);
  });
}

// tanh(u) = 2 * sigmoid(2u) - 1
void cap(const float* x, float limit, int width, float* out) {
  for_each_vector(width, [&](int i, int count) {
    store_first(out + i, times_sigmoid(splat(2 * limit), load_first(x + i, count) * (2 / limit)) - limit, count);
  });
}

void rotate(float* head, const float* cos_sin, int head_dim) {
  const int half = head_dim / 2;
  for (int i = 0; i < half; i++) {
    const float cos = cos_sin[i];
    const float sin = cos_sin[half + i];
    const float low = head[i];
    const float high = head[half + i];
    head[i] = low * cos - high * sin;
    head[half + i] = high * cos + low * sin;
  }
}

}  // namespace

#define DEFINE_KERNELS(variant)                                                                              \
  const Kernels variant##_kernels = {#variant, kUsefulRounding, strip_width, multiply, round_row, round_spans, \
                                     unpack_row, norm, add_multiple, rotate, store_slot, attend, gate, cap,    \
                                     convolve, delta_rule, top_score, exponentiate, find_at_least}
#define DEFINE_KERNELS_FOR(variant) DEFINE_KERNELS(variant)
DEFINE_KERNELS_FOR(KVCHAT_VARIANT);

}  // namespace kvchat
