// Compares one variant with another, on inputs that reach every height and width of tile. It takes
// a few milliseconds, so it runs at every start and nothing is stored.
#include <algorithm>
#include <cmath>
#include <random>

#include "variants.h"

namespace kvchat {
namespace {

using Floats = std::vector<float>;
using Bytes = std::vector<uint8_t>;

constexpr int kMaxRows = 7;  // one more than the tallest tile

struct Noise {
  std::minstd_rand generator;

  // From -1 to 1.
  Floats floats(size_t count) {
    Floats values(count);
    for (float& value : values) value = int(generator() % 2001 - 1000) / 1000.f;
    return values;
  }

  Bytes bytes(size_t count, int lowest, int highest) {
    Bytes values(count);
    for (uint8_t& value : values) value = lowest + generator() % (highest - lowest + 1);
    return values;
  }
};

Bytes weight_bytes(Noise& noise, Format format, size_t count) {
  if (format == Format::q4 || is_blocks(format)) return noise.bytes(count, 0, 255);
  if (format == Format::q8) return noise.bytes(count, 128 - 45, 128 + 45);  // so no norm exceeds q8's limit
  return noise.bytes(count, 0x3c, 0x3e);  // whatever the type, these bytes make a number near 1
}

Floats products(const Kernels& kernels, Format format, int group, bool are_many = false) {
  const size_t most_rows = are_many ? kManyRows + 2 : kMaxRows;
  const bool in_spans = are_many && !is_quantized(format);
  constexpr int kPanels = 2 * kMaxStrip - 1;
  constexpr int kOutputs = kPanels * kPanel - 3;
  constexpr int kRuns = 11;  // more than the widest group
  constexpr int kInputs = kRuns * kRun - 5;
  const bool quantized = is_quantized(format);
  const size_t row_bytes = row_bytes_of(format, kInputs);

  Noise noise;
  const Bytes weights = weight_bytes(noise, format, kPanels * kPanel * row_bytes);
  const Bytes scales = noise.bytes(kPanels * kPanel * kRuns * 2, 0x20, 0x27);
  const Bytes zeros = noise.bytes(kPanels * kPanel * kRuns, 0, 255);
  const Floats bias = noise.floats(kPanels * kPanel);
  const Floats balance = noise.floats(kRuns * kRun);
  Floats x = noise.floats(most_rows * kInputs);
  Floats operand = noise.floats(most_rows * kOutputs);
  const Bytes steps = noise.bytes(is_blocks(format) ? kPanels * kPanel * kRuns * 2 : 0, 0, 255);
  const Bytes levels = noise.bytes(16, 0, is_blocks(format) ? 2 * middle_level(format) - 1 : 0);
  Matrix matrix{format, kOutputs, kInputs, weights.data(), kPanel * row_bytes, bias.data(),
                group, quantized ? (const uint16_t*)scales.data() : nullptr, zeros.data(), balance.data()};
  if (is_blocks(format)) {
    matrix.balance = nullptr;
    if (group > kRun) matrix.steps = (const int8_t*)steps.data();
    if (group > kRun && may_have_offsets(format)) {
      matrix.offsets = matrix.scales;
      matrix.offset_steps = matrix.steps + kPanel;
    }
    matrix.levels = levels.data();
    matrix.grid = (const uint16_t*)weights.data();
  }

  std::vector<Run> rounded(most_rows * kRuns);
  for (size_t row = 0; quantized && row < most_rows; row++)
    kernels.round_row(matrix, &x[row * kInputs], &rounded[row * kRuns]);
  std::vector<Span> spans(most_rows * (kInputs / kSpan + 1));
  if (in_spans) kernels.round_spans({x.data(), kInputs}, most_rows, kInputs, spans.data(), most_rows);
  Bytes scratch(product_scratch(format, kInputs));
  Floats results(kInputs);
  kernels.unpack_row(matrix, kOutputs - 1, results.data());
  for (int rows = are_many ? most_rows : 1; rows <= int(most_rows); rows++) {
    Floats out(rows * kOutputs);
    const Epilogue epilogue = Epilogue(rows % 7);
    const Product product{matrix, {x.data(), kInputs}, rounded.data(), epilogue,
                          {operand.data(), kOutputs}, {out.data(), kOutputs},
                          {in_spans ? spans.data() : nullptr, most_rows}};
    kernels.multiply(product, 0, rows, {0, kMaxStrip, 2}, scratch.data());
    kernels.multiply(product, 0, rows, {1, kMaxStrip - 1, 2}, scratch.data());
    results.insert(results.end(), out.begin(), out.end());
  }
  return results;
}

Floats attention(const Kernels& kernels, Format format, Rounding rounding = Rounding::none) {
  constexpr int kTiles = 5;
  const int dim = (rounding == Rounding::bytes ? 6 : 5) * kPanel;
  const int padded_dim = padded_head_dim(format, dim);

  Noise noise;
  Floats memory(kTiles * tile_bytes(format, padded_dim) / sizeof(float));
  const HeadCache cache{format, padded_dim, (uint8_t*)memory.data(), tile_bytes(format, padded_dim)};
  const Floats heads = noise.floats(kTiles * kPanel + 2 * dim);
  for (int slot = 0; slot < kTiles * kPanel; slot++) kernels.store(cache, slot, &heads[slot], &heads[slot + dim], dim);
  std::vector<Block> blocks = {{4, 0, kPanel}, {1, 3, 7}, {0, 0, kPanel}, {2, 0, kPanel}, {3, 0, kPanel}};
  const Bytes mask = noise.bytes(2 * kMaxRows, 0, 255);
  Floats q = noise.floats(kMaxRows * dim);
  Floats scratch(attention_scratch(kMaxRows, padded_dim));

  // Bytes are for a distant chunk, which only many rows meet.
  const bool is_distant = rounding == Rounding::bytes;
  for (int b = kTiles; is_distant && b <= kFewestBlocksForBytes; b++) blocks.push_back({b % kTiles, 0, kPanel});
  const int count = blocks.size();
  const int begin = is_distant ? kBlocksPerChunk : 0;
  const int end = is_distant ? begin + kBlocksPerChunk : count;

  Floats results;
  for (int rows = rounding == Rounding::none ? 1 : kMaxRows - 1; rows <= kMaxRows; rows++) {
    Floats partial(rows * (padded_dim + kPanel));
    kernels.attend({cache, {q.data(), size_t(dim)}, rows, 1, dim, blocks.data(), count, begin, end, count - 1,
                    (const uint16_t*)mask.data(), 0, 1, rounding, scratch.data(), partial.data()});
    results.insert(results.end(), partial.begin(), partial.end());
  }
  return results;
}

Floats norm_and_rotation(const Kernels& kernels) {
  constexpr int kWidth = 70;
  Noise noise;
  Floats x = noise.floats(kWidth);
  const Floats weight = noise.floats(kWidth);
  kernels.norm(x.data(), weight.data(), 0.01f, kWidth, x.data());
  kernels.add_multiple(weight.data(), 0.3f, kWidth, x.data());
  kernels.gate(weight.data(), x.data(), true, kWidth, x.data());
  kernels.cap(x.data(), 0.5f, kWidth, x.data());
  kernels.rotate(x.data(), noise.floats(kWidth).data(), kWidth);
  return x;
}

Floats recurrence(const Kernels& kernels) {
  constexpr int kKeys = 21, kValues = 37, kChannels = 2 * kKeys + kValues, kKernel = 3, kTokens = 3;
  constexpr int kWidth = kChannels + 2 + kValues, kTail = (kKernel - 1) * kChannels;
  Noise noise;
  Floats x = noise.floats(kJournal * kWidth);
  const Floats source = noise.floats(kTail + kKeys * kValues);
  Floats results(source.size() + (kTokens + 2) * kValues);
  float* out = &results[source.size()];
  const Stream stream{{0, kTokens, 0, 0, kJournal - 1, 2, 4, 1, 0}, {x.data(), kWidth}, {x.data(), kWidth},
                      source.data(), results.data(), x.data(), kKernel, kChannels};
  const DeltaHead head{kKeys, kValues, 0, kKeys, 2 * kKeys, kChannels, kChannels + 1, kChannels + 2, kTail,
                       -0.1f, 0.2f, x.data(), 0.01f, {out + 2 * kValues, kValues}};
  alignas(64) float scratch[delta_scratch(kKeys, kValues)];
  kernels.delta_rule(stream, head, scratch);
  kernels.convolve(stream, 1, 5, kValues, out);
  kernels.gate(x.data(), source.data(), false, kValues, out + kValues);
  return results;
}

Floats sampling(const Kernels& kernels) {
  constexpr int kVocab = 150;
  const Floats scores = Noise().floats(kVocab);
  const float top = kernels.top_score(scores.data(), kVocab);
  Floats results(kVocab);
  const float total = kernels.exponentiate(scores.data(), kVocab, top, 0.5f, results.data());
  results.push_back(total);
  std::vector<int32_t> found(kVocab);
  kernels.find_at_least(scores.data(), kVocab, 0.9f, found.data());
  results.insert(results.end(), found.begin(), found.end());
  return results;
}

// The tolerance is relative to the largest expected value.
bool agree(const Floats& actual, const Floats& expected, float tolerance) {
  float top = 0;
  for (float value : expected) top = std::max(top, std::abs(value));
  const auto close = [&](float a, float b) { return std::abs(a - b) <= tolerance * top; };
  return std::equal(actual.begin(), actual.end(), expected.begin(), close);
}

}  // namespace

std::string find_difference(const Kernels& tested, const Kernels& trusted) {
  constexpr float kExact = 1e-5f;
  constexpr float kRounded = 2e-3f;  // a value on the boundary between two codes may go either way
  constexpr float kShort = 1e-4f;    // likewise with 16 bits
  const std::string format_names[] = {"f32", "f16", "bf16", "q8", "q4"};

  for (Format format : {Format::f32, Format::f16, Format::bf16, Format::q8, Format::q4}) {
    const std::string& name = format_names[int(format)];
    const bool quantized = is_quantized(format);
    for (int group : quantized ? std::vector<int>{32, 64, 256} : std::vector<int>{kRun}) {
      const Floats actual = products(tested, format, group);
      if (!agree(actual, products(trusted, format, group), quantized ? kRounded : kExact)) return name + " products";
    }
    const float tolerance = format == Format::q4 ? kRounded : quantized ? kShort : kExact;
    if (!agree(attention(tested, format), attention(trusted, format), tolerance)) return name + " attention";
  }
  for (Format format : {Format::bf16, Format::q4}) {
    const auto of_many = [&](const Kernels& kernels) { return products(kernels, format, kRun, true); };
    const float tolerance = format == Format::q4 ? kRounded : kShort;
    if (!agree(of_many(tested), of_many(trusted), tolerance)) return "products of many rows";
  }
  for (Rounding rounding : {Rounding::shorts, Rounding::bytes}) {
    const auto rounded = [&](const Kernels& kernels) { return attention(kernels, Format::f16, rounding); };
    const float tolerance = rounding == Rounding::bytes ? kRounded : kShort;
    if (!agree(rounded(tested), rounded(trusted), tolerance)) return "rounded attention";
  }
  for (Format format = Format::linear2; format <= Format::iq3_s; format = Format(int(format) + 1)) {
    const bool has_steps = format != Format::linear5 && format != Format::linear8 && format != Format::mxfp4;
    const int group = has_steps ? kMaxGroup : kRun;
    if (!agree(products(tested, format, group), products(trusted, format, group), kRounded)) return "GGUF products";
  }
  if (!agree(norm_and_rotation(tested), norm_and_rotation(trusted), kExact)) return "norms and rotations";
  if (!agree(recurrence(tested), recurrence(trusted), kExact)) return "recurrent layers";
  if (!agree(sampling(tested), sampling(trusted), kExact)) return "sampling weights";
  return "";
}

}  // namespace kvchat
