// Checks one instruction set's kernels against scalar arithmetic, without Python. See `make neon-check`.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

#include "kernels.h"

using namespace kvchat;
using Floats = std::vector<float>;

#define JOIN(isa) isa##_kernels
#define KERNELS_OF(isa) JOIN(isa)
const Kernels& kernels = KERNELS_OF(KVCHAT_ISA);

std::mt19937 generator(0);
int passed = 0, failed = 0;

Floats normal(size_t count) {
  Floats values(count);
  for (float& value : values) value = std::normal_distribution<float>()(generator);
  return values;
}

void expect(const char* what, Format format, int size, double error, double tolerance) {
  if (error <= tolerance) return void(passed++);
  printf("%s, format %d, size %d: off by %g\n", what, int(format), size, error);
  failed++;
}

void track(double& worst, double actual, double expected) {
  if (!std::isnan(worst) && !(std::abs(actual - expected) <= worst)) worst = std::abs(actual - expected);
}

// Random packed weights, and the values that they stand for.
struct Weights {
  std::vector<uint8_t> bytes, zeros;
  std::vector<uint16_t> scales;
  Floats values;
  Matrix matrix;

  Weights(Format format, int outputs, int inputs) : values(outputs * inputs) {
    const bool q8 = format == Format::q8, q4 = format == Format::q4;
    const int groups = (inputs + kGroup - 1) / kGroup;
    const int row_bytes = q8 ? groups * 32 : q4 ? groups * 16 : inputs * (format == Format::f32 ? 4 : 2);
    bytes.resize(outputs * row_bytes), scales.resize(outputs * groups), zeros.resize(outputs * groups);
    for (uint16_t& scale : scales) scale = (q8 ? 8 : 12) << 10 | generator() % 1024;
    for (uint8_t& zero : zeros) zero = generator();
    for (int n = 0; n < outputs; n++)
      for (int k = 0; k < inputs; k++) {
        const int lane = n % kPanel, group = (n / kPanel * groups + k / kGroup) * kPanel + lane;
        uint8_t* panel = bytes.data() + n / kPanel * kPanel * row_bytes;
        const auto code_byte = [&](int index) -> uint8_t& { return panel[(index / 4 * kPanel + lane) * 4 + index % 4]; };
        float& value = values[n * inputs + k];
        if (q8) {
          value = half_value(scales[group]) * int8_t(code_byte(k) = generator() % 255 - 127);
        } else if (q4) {
          const int code = generator() % 16;
          code_byte(k / 32 * 16 + k % 16) |= code << k % 32 / 16 * 4;
          value = half_value(scales[group]) * (code - zeros[group] / 16.f);
        } else {
          const uint16_t half = (generator() & 0x83f8) | (10 + generator() % 5) << 10;  // fits all three types
          value = half_value(half);
          uint32_t bits;
          memcpy(&bits, &value, 4);
          if (format == Format::f32) ((uint32_t*)panel)[k * kPanel + lane] = bits;
          else ((uint16_t*)panel)[k * kPanel + lane] = format == Format::f16 ? half : bits >> 16;
        }
      }
    matrix = {format, outputs, inputs, bytes.data(), size_t(row_bytes) * kPanel, nullptr,
              q8 || q4 ? scales.data() : nullptr, q4 ? zeros.data() : nullptr};
  }

  static float half_value(uint16_t half) { return (half >> 15 ? -1 : 1) * std::ldexp(1024 + half % 1024, (half >> 10 & 31) - 25); }
};

void check_product(Format format, int rows, bool gated) {
  const int outputs = 48, inputs = 77, groups = 3;
  Weights weights(format, outputs, inputs);
  Floats x = normal(rows * inputs), bias = normal(outputs), residual = normal(rows * outputs), out(rows * outputs), row(inputs);
  weights.matrix.bias = bias.data();
  std::vector<CodeGroup> codes(rows * groups);
  double worst = 0, rounding = 0;
  for (int r = 0; weights.matrix.scales && r < rows; r++) {
    kernels.quantize_row(&x[r * inputs], inputs, &codes[r * groups]);
    for (int k = 0; k < inputs; k++) {
      const CodeGroup& group = codes[r * groups + k / kGroup];
      track(rounding, x[r * inputs + k] / group.scale, group.codes[k % kGroup]);
      x[r * inputs + k] = group.scale * group.codes[k % kGroup];
    }
  }
  expect("quantize_row", format, rows, rounding, 0.501);

  const Rows added = {gated ? nullptr : residual.data(), outputs};
  kernels.multiply({weights.matrix, {x.data(), inputs}, added, {out.data(), outputs}, gated, codes.data()}, 0, rows, 0, 3);
  for (int r = 0; r < rows; r++) {
    const auto dot = [&](int n) {
      double total = bias[n];
      for (int k = 0; k < inputs; k++) total += double(x[r * inputs + k]) * weights.values[n * inputs + k];
      return total;
    };
    for (int n = 0; n < (gated ? outputs / 2 : outputs); n++) {
      const int gate = n / 8 * kPanel + n % 8;
      const double expected = gated ? dot(gate) / (1 + std::exp(-dot(gate))) * dot(gate + 8) : dot(n) + residual[r * outputs + n];
      track(worst, out[r * outputs + n], expected);
    }
  }
  const bool drops_low_bits = format == Format::q8 && !strcmp(kernels.name, "avx2");
  expect("multiply", format, rows, worst, drops_low_bits ? (gated ? 0.3 : 0.02) : 2e-4);

  kernels.unpack_row(weights.matrix, rows, row.data());
  expect("unpack_row", format, rows, !std::equal(row.begin(), row.end(), &weights.values[rows * inputs]), 0);
}

void check_attention(Format format, int queries, double tolerance) {
  const int dim = 40, padded = 48, group = 3, tiles = 11, rows = queries * group, masked = 2;
  Floats memory(tiles * tile_bytes(format, padded) / 4), keys = normal(tiles * kPanel * dim), values = normal(keys.size());
  const HeadCache cache{format, padded, (uint8_t*)memory.data(), tile_bytes(format, padded)};
  for (int slot = 0; slot < tiles * kPanel; slot++) kernels.store(cache, slot, &keys[slot * dim], &values[slot * dim], dim);
  std::vector<Block> blocks;
  for (int tile = tiles; tile--;) blocks.push_back(tile == 5 ? Block{tile, 3, 7} : Block{tile, 0, kPanel});
  std::vector<uint16_t> mask(queries * masked);
  for (uint16_t& bits : mask) bits = generator();
  Floats q = normal(rows * dim), scratch(rows * (padded + kKeysPerChunk)), partial(rows * (padded + kPanel));
  kernels.attend({cache, {q.data(), group * dim}, queries, group, dim, blocks.data(), tiles, tiles - masked, mask.data(), 0,
                  masked, scratch.data(), partial.data()});

  double worst = 0;
  for (int row = 0; row < rows; row++) {
    std::vector<double> summed(dim);
    double total = 0;
    for (int b = 0; b < tiles; b++)
      for (int lane = blocks[b].first; lane < blocks[b].first + blocks[b].count; lane++) {
        if (b >= tiles - masked && !(mask[row / group * masked + b - (tiles - masked)] >> lane & 1)) continue;
        const int at = (blocks[b].tile * kPanel + lane) * dim;
        double score = 0;
        for (int d = 0; d < dim; d++) score += double(q[row * dim + d]) * keys[at + d] / std::sqrt(dim);
        total += std::exp(score);
        for (int d = 0; d < dim; d++) summed[d] += std::exp(score) * values[at + d];
      }
    const float* own = &partial[row * (padded + kPanel)];
    for (int d = 0; d < dim; d++) track(worst, own[d] / own[padded + 1], summed[d] / total);
  }
  expect("attend", format, queries, worst, tolerance);
}

void check_norm_and_rotate(int width) {
  const Floats x = normal(width), weight = normal(width), angles = normal(width);
  Floats out(width), turned = x;
  kernels.norm(x.data(), weight.data(), 0.01f, width, out.data());
  kernels.rotate(turned.data(), angles.data(), width);
  double squares = 0, worst = 0;
  for (float value : x) squares += value * value;
  for (int i = 0, half = width / 2; i < width; i++) {
    track(worst, out[i], x[i] * weight[i] / std::sqrt(squares / width + 0.01));
    track(worst, turned[i], x[i] * angles[i % half] + (i < half ? -x[i + half] : x[i - half]) * angles[half + i % half]);
  }
  expect("norm and rotate", Format::f32, width, worst, 1e-5);
}

int main() {
  for (int size = 1; size <= 14; size++) {
    for (Format format : {Format::f32, Format::f16, Format::bf16, Format::q8, Format::q4})
      for (bool gated : {false, true}) check_product(format, size, gated);
    check_attention(Format::f32, size, 1e-5);
    check_attention(Format::f16, size, 1e-3);
    check_attention(Format::bf16, size, 1e-2);
    check_attention(Format::q8, size, 2e-2);
    check_norm_and_rotate(2 * size);
  }
  printf("%s: %d passed, %d failed\n", kernels.name, passed, failed);
  return failed != 0;
}
