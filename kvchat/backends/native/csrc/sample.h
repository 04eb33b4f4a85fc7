// Draws a token from one row of scores. torch_sampler.py has the same rule in torch, for other devices.
#pragma once

#include "kernels.h"

namespace kvchat {

struct SamplingRule {
  float temperature;  // 0 is greedy
  int64_t top_k;      // 0 is off
  double top_p;
  double min_p;
};

struct Choice {
  int token;
  float logprob;  // NaN if the logits or the scores give no distribution
};

// Copies the scores whose bit is set, lowest bit first. The others become minus infinity.
void mask(const float* scores, const uint8_t* bits, int vocab, float* out);

// `scores` are the logits after penalties and masks. `draw` is a random number in (0, 1].
Choice sample(const Kernels& kernels, const float* logits, const float* scores, int vocab, const SamplingRule& rule,
              double draw);

}  // namespace kvchat
