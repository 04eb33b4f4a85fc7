// A mixture of experts. Each token gets a row for each expert that it chose, and the rows are sorted by expert. So one
// product serves all experts, and reads those that were chosen once.
#include <cmath>
#include <numeric>

#include "program.h"

namespace kvchat {
namespace {

// The best come first, and of equals the earlier. Whatever the scores hold, NaN included, they are different experts.
void choose(const float* scores, int count, int chosen, int* best) {
  for (int expert = 0; expert < count; expert++) {
    int place = std::min(expert, chosen);
    for (; place > 0 && scores[expert] > scores[best[place - 1]]; place--)
      if (place < chosen) best[place] = best[place - 1];
    if (place < chosen) best[place] = expert;
  }
}

void route(const Experts& experts, const float* scores, int* best, float* weights) {
  const int count = experts.down.size();
  const auto weight_of = [&](int expert) {
    return experts.sigmoid ? 1 / (1 + std::exp(-scores[expert])) : std::exp(scores[expert] - scores[best[0]]);
  };
  std::vector<float> biased;
  for (int expert = 0; experts.bias && expert < count; expert++)
    biased.push_back(weight_of(expert) + experts.bias[expert]);
  choose(experts.bias ? biased.data() : scores, count, experts.chosen, best);
  std::transform(best, best + experts.chosen, weights, weight_of);
  float total = 0;
  if (experts.renormalises) total = std::accumulate(weights, weights + experts.chosen, experts.sigmoid ? 1e-6f : 0.f);
  else if (experts.sigmoid) total = 1;
  else for (int expert = 0; expert < count; expert++) total += weight_of(expert);
  for (int place = 0; place < experts.chosen; place++)
    weights[place] = weights[place] / total * (experts.scales ? experts.scales[best[place]] : 1) * experts.scale;
}

// Returns each expert's first row, and then the end. `rows` gets the row of each choice.
std::vector<int> sort_by_expert(const std::vector<int>& choices, int experts, std::vector<int>& rows) {
  std::vector<int> starts(experts + 1);
  for (size_t index = 0; index < choices.size(); index++) rows[index] = starts[choices[index] + 1]++;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (size_t index = 0; index < choices.size(); index++) rows[index] += starts[choices[index]];
  return starts;
}

std::vector<Share> shares_of(const std::vector<Linear>& experts, const std::vector<int>& starts) {
  std::vector<Share> shares;
  for (size_t expert = 0; expert < experts.size(); expert++) {
    const int rows = starts[expert + 1] - starts[expert];
    if (rows) shares.push_back({&experts[expert], starts[expert], rows});
  }
  return shares;
}

}  // namespace

void Program::mix(const Experts& experts, int tokens, Rows x, Rows scores, Rows residual, Rows out) {
  const int chosen = experts.chosen;
  const int width = experts.down[0].outputs;
  std::vector<int> choices(tokens * chosen);
  std::vector<float> weights(choices.size());
  for_each_row(tokens, [&](int token) {
    route(experts, scores.data + token * scores.stride, &choices[token * chosen], &weights[token * chosen]);
  });
  std::vector<int> rows(choices.size());
  const std::vector<int> starts = sort_by_expert(choices, experts.down.size(), rows);

  const Rows inner = experts_inner_.rows(rows.size(), experts.down[0].inputs);
  const Rows results = experts_results_.rows(rows.size(), width);
  multiply(shares_of(experts.gate_up, starts), x, {rows.data(), chosen}, {}, inner);
  multiply(shares_of(experts.down, starts), inner, {}, {}, results);
  for_each_row(tokens, [&](int token) {
    float* total = out.data + token * out.stride;
    if (residual.data) std::copy_n(residual.data + token * residual.stride, width, total);
    else std::fill_n(total, width, 0);
    for (int index = token * chosen; index < (token + 1) * chosen; index++)
      kernels.add_multiple(results.data + rows[index] * results.stride, weights[index], width, total);
  });
}

}  // namespace kvchat
