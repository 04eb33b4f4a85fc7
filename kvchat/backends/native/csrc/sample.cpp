#include "sample.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <functional>
#include <memory>
#include <vector>

namespace kvchat {
namespace {

struct Scores {
  const Kernels& kernels;
  const float* values;
  int count;
  float top;

  std::vector<int32_t> at_least(float bound) const {
    const std::unique_ptr<int32_t[]> found(new int32_t[count]);  // not cleared: little of it is touched
    const int total = kernels.find_at_least(values, count, bound, found.get());
    return std::vector<int32_t>(found.get(), found.get() + total);
  }

  // The tokens whose weight is at least this, relative to the likeliest, and perhaps a few more.
  std::vector<int32_t> weighing_at_least(double weight, float temperature) const {
    const double bound = top + temperature * (std::log(weight) - 1e-3);
    return at_least(std::max<double>(bound, -FLT_MAX));
  }

  std::vector<int32_t> best(int k) const {
    std::vector<float> highest(k);
    std::partial_sort_copy(values, values + count, highest.begin(), highest.end(), std::greater<float>());
    std::vector<int32_t> tokens = at_least(highest.back());
    if (int(tokens.size()) > k) {  // some tie for the last place
      std::stable_sort(tokens.begin(), tokens.end(), [&](int a, int b) { return values[a] > values[b]; });
      tokens.resize(k);
      std::sort(tokens.begin(), tokens.end());
    }
    return tokens;
  }
};

struct Candidate {
  int token;
  float weight;  // relative to the likeliest
};

std::vector<Candidate> weigh(const Scores& scores, const std::vector<int32_t>& tokens, float temperature) {
  std::vector<float> weights;
  for (int token : tokens) weights.push_back(scores.values[token]);
  scores.kernels.exponentiate(weights.data(), weights.size(), scores.top, temperature, weights.data());
  std::vector<Candidate> candidates;
  for (size_t i = 0; i < tokens.size(); i++) candidates.push_back({tokens[i], weights[i]});
  return candidates;
}

double total_weight(const std::vector<Candidate>& candidates) {
  double total = 0;
  for (const Candidate& candidate : candidates) total += candidate.weight;
  return total;
}

// Keeps the likeliest, in order, until they weigh `wanted` together.
void keep_nucleus(std::vector<Candidate>& candidates, double wanted) {
  std::stable_sort(candidates.begin(), candidates.end(), [](Candidate a, Candidate b) { return a.weight > b.weight; });
  size_t kept = 1;
  for (double total = candidates[0].weight; kept < candidates.size() && total < wanted; kept++)
    total += candidates[kept].weight;
  candidates.resize(kept);
}

std::vector<Candidate> find_candidates(const Scores& scores, const SamplingRule& rule) {
  const float temperature = rule.temperature;
  std::vector<Candidate> candidates;
  if (rule.top_k > 0 && rule.top_k < scores.count) {
    candidates = weigh(scores, scores.best(rule.top_k), temperature);
    if (rule.top_p < 1) keep_nucleus(candidates, rule.top_p * total_weight(candidates));
  } else if (rule.top_p < 1) {
    const double mass = scores.kernels.exponentiate(scores.values, scores.count, scores.top, temperature, nullptr);
    // All tokens below this weight together weigh less than top-p leaves out.
    const double negligible = (1 - rule.top_p) * mass / scores.count;
    candidates = weigh(scores, scores.weighing_at_least(std::max(negligible, rule.min_p), temperature), temperature);
    keep_nucleus(candidates, rule.top_p * mass);
  } else {
    candidates = weigh(scores, scores.weighing_at_least(rule.min_p, temperature), temperature);
  }
  const auto too_light = [&](Candidate candidate) { return candidate.weight < rule.min_p; };
  candidates.erase(std::remove_if(candidates.begin(), candidates.end(), too_light), candidates.end());
  return candidates;
}

int draw_from(const std::vector<Candidate>& candidates, double draw) {
  const double target = draw * total_weight(candidates);
  double total = 0;
  for (const Candidate& candidate : candidates) {
    total += candidate.weight;
    if (total >= target) return candidate.token;
  }
  return candidates.back().token;
}

}  // namespace

void mask(const float* scores, const uint8_t* bits, int vocab, float* out) {
  using Four = float __attribute__((vector_size(16)));
  Four ceilings[16];  // for four tokens, by their bits
  for (int nibble = 0; nibble < 16; nibble++)
    for (int lane = 0; lane < 4; lane++) ceilings[nibble][lane] = nibble >> lane & 1 ? INFINITY : -INFINITY;
  int first = 0;
  for (; first + 4 <= vocab; first += 4) {
    const Four ceiling = ceilings[bits[first >> 3] >> (first & 4) & 15];
    Four four;
    memcpy(&four, scores + first, sizeof four);
    four = ceiling < four ? ceiling : four;
    memcpy(out + first, &four, sizeof four);
  }
  for (; first < vocab; first++) out[first] = bits[first / 8] >> first % 8 & 1 ? scores[first] : -INFINITY;
}

Choice sample(const Kernels& kernels, const float* logits, const float* adjusted, int vocab, const SamplingRule& rule,
              double draw) {
  const float top_logit = kernels.top_score(logits, vocab);
  const float log_total = std::log(kernels.exponentiate(logits, vocab, top_logit, 1, nullptr));
  const Scores scores{kernels, adjusted, vocab, adjusted == logits ? top_logit : kernels.top_score(adjusted, vocab)};
  if (!std::isfinite(log_total) || !std::isfinite(scores.top)) return {0, NAN};

  const bool is_greedy = rule.temperature == 0;
  const int token = is_greedy ? scores.at_least(scores.top)[0] : draw_from(find_candidates(scores, rule), draw);
  return {token, logits[token] - top_logit - log_total};
}

}  // namespace kvchat
