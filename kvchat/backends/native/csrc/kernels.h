// What the kernels are given. Kernels trust their arguments: program.cpp checks them first.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvchat {

// Every right-hand operand (weights, keys, values) is stored in panels of [depth][kPanel], so that
// a product reads one linear stream and needs no horizontal sums.
constexpr int kPanel = 16;

constexpr int kGroup = 32;  // weights, or activations, that share a scale

enum class Format { f32, f16, bf16, q8, q4 };

struct Rows {
  float* data;
  size_t stride;  // a multiple of kPanel; the padding may be overwritten
};

// [outputs / kPanel][inputs][kPanel], padded with zeros. With q8 and q4, an element is four bytes of codes.
struct Matrix {
  Format format;
  int outputs, inputs;
  const uint8_t* data;
  size_t panel_bytes;
  const float* bias;  // padded like the outputs, or null
  const uint16_t* scales;  // q8 and q4: float16 [outputs / kPanel][groups][kPanel]
  const uint8_t* zeros;    // q4: likewise
};

struct CodeGroup {
  int8_t codes[kGroup];
  float scale;
  float zero_weight;  // what one unit of a q4 zero adds to the dot product: -sum(codes) / 16
  int32_t lost_to_shifts;  // see SignedDot
};

// out = x * weights + bias + residual. Gated: each panel holds kPanel / 2 gate rows, then as many
// up rows, and out = silu(gate) * up.
struct Product {
  Matrix weights;
  Rows x, residual, out;
  bool gated;
  const CodeGroup* x_codes;  // for q8 and q4: x as [row][group]
};

// One KV head of one layer, in tiles of kPanel slots. A tile holds keys as [dim][slot], then
// values as [dim / kPanel][slot][kPanel]; with q8, then a float scale for each key and each value.
struct HeadCache {
  Format format;
  int padded_dim;
  uint8_t* data;
  size_t tile_stride;
};

constexpr size_t tile_bytes(Format format, int padded_dim) {
  return 2 * kPanel * (format == Format::q8 ? padded_dim + 4 : padded_dim * (format == Format::f32 ? 4 : 2));
}

// Neighbouring slots of one tile.
struct Block {
  int32_t tile;
  uint8_t first, count;
};

// Some queries, all heads of one group, against a list of blocks. Rows run [query][head].
struct Attention {
  HeadCache cache;
  Rows q;  // starts at the group's first head
  int queries, group, head_dim;
  const Block* blocks;
  int block_count;
  int first_masked;      // blocks before this one are wholly visible
  const uint16_t* mask;  // a bit per slot of a tile: [head][query][block - first_masked]
  size_t mask_head_stride, mask_query_stride;
  float* scratch;  // rows * (padded_dim + kKeysPerChunk)
  float* partial;  // [row][padded_dim + kPanel]: weighted values, then the top score and the weights' sum
};

constexpr int kKeysPerChunk = 128;

struct Kernels {
  const char* name;
  void (*multiply)(const Product&, int first_row, int rows, int first_panel, int panels);
  void (*quantize_row)(const float* x, int width, CodeGroup* out);
  void (*unpack_row)(const Matrix&, int row, float* out);
  void (*norm)(const float* x, const float* weight, float eps, int width, float* out);
  void (*rotate)(float* head, const float* cos_sin, int head_dim);
  void (*store)(const HeadCache&, int slot, const float* key, const float* value, int head_dim);
  void (*attend)(const Attention&);
};

extern const Kernels portable_kernels, avx2_kernels, neon_kernels;

}  // namespace kvchat
