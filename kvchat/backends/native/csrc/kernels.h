// What the kernels are given. Kernels trust their arguments: operations.cpp checks them first.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvchat {

// Every right-hand operand (weights, keys, values) is stored in panels of [depth][kPanel], so that
// a product reads one linear stream and needs no horizontal sums.
constexpr int kPanel = 16;

// Quantised inputs come in runs. A rotation mixes one run, and 1, 2, 4 or 8 runs share a scale.
constexpr int kRun = 32;
constexpr int kMaxGroup = 256;

constexpr float kLog2E = 1.44269504f;

// Those from linear2 on hold GGUF's blocks, and are for weights only. The last row has codebooks; iq2 and iq3, grids.
enum class Format {
  f32, f16, bf16, q8, q4,
  linear2, linear3, linear4, linear5, linear6, linear8,
  iq4, mxfp4, iq2_xxs, iq2_xs, iq2_s, iq3_xxs, iq3_s,
};

constexpr bool is_quantized(Format format) { return format >= Format::q8; }
constexpr bool is_blocks(Format format) { return format >= Format::linear2; }
constexpr bool has_codebook(Format format) { return format >= Format::iq4; }
constexpr bool has_grid(Format format) { return format >= Format::iq2_xxs; }
constexpr bool fills_bytes(Format format) {
  return format == Format::linear8 || (has_codebook(format) && format != Format::mxfp4);
}

constexpr int code_bits(Format format) {
  constexpr int kBits[] = {32, 16, 16, 8, 4, 2, 3, 4, 5, 6, 8, 4, 4, 2, 2, 2, 3, 3};
  return kBits[int(format)];
}

// What is added to a block's levels to make them unsigned.
constexpr int middle_level(Format format) {
  return fills_bytes(format) ? 128 : format == Format::mxfp4 ? 16 : 1 << (code_bits(format) - 1);
}

constexpr int grid_points(Format format) {
  if (format == Format::iq2_s) return 1024;
  return format == Format::iq2_xs || format == Format::iq3_s ? 512 : has_grid(format) ? 256 : 0;
}

constexpr bool may_have_offsets(Format format) {
  return format == Format::linear2 || format == Format::linear4 || format == Format::linear5;
}

constexpr int steps_per_run(Format format) {
  const bool is_fine = format == Format::linear2 || format == Format::linear3 || format == Format::linear6;
  return is_fine || grid_points(format) > 256 ? 2 : 1;
}

// The bytes that one output's weights take.
constexpr size_t row_bytes_of(Format format, size_t inputs) {
  return (is_quantized(format) ? (inputs + kRun - 1) / kRun * kRun : inputs) * code_bits(format) / 8;
}

struct Rows {
  float* data;
  size_t stride;
};

static inline float* row_of(Rows rows, size_t row) { return rows.data + row * rows.stride; }

// [outputs / kPanel][inputs][kPanel], padded with zeros. If it is quantised (formats.py), an element is
// a word of four bytes of codes.
struct Matrix {
  Format format;
  int outputs;
  int inputs;
  const uint8_t* data;
  size_t panel_bytes;
  const float* bias;  // padded like the outputs, or null

  // Only if it is quantised.
  int group;               // inputs that share a scale
  const uint16_t* scales;  // float16 [outputs / kPanel][groups][kPanel]
  const uint8_t* zeros;    // q4: likewise
  const float* balance;    // padded to whole runs; null if the matrix is neither balanced nor rotated

  // Only with blocks, and each may be null. They are laid out as the scales are.
  const int8_t* steps = nullptr;
  const uint16_t* offsets = nullptr;
  const int8_t* offset_steps = nullptr;

  // Only with a codebook.
  const uint8_t* levels = nullptr;  // 16, each plus middle_level()
  const uint16_t* grid = nullptr;   // as grids.h reads it
  float unit = 1;
};

// One run of activations, rounded for one matrix's format.
struct Run {
  int8_t codes[kRun];
  float scale;
  union {
    int32_t start;      // q8 and blocks: what the sums start from, to cancel what makes each weight unsigned
    float first_total;  // linear2, whose sums start from zero: `total` for the first half of the run
  };
  union {
    float zero_weight;     // q4: what one unit of a zero adds to the dot product, -sum(codes) / 16
    int32_t second_start;  // with two steps, each half of the run has its own
    float total;           // with offsets: the sum of the rounded activations that share the last step
  };
};

// Neighbouring floats of one row, rounded to 16 bits (spans.h).
constexpr int kSpan = 128;
struct Span {
  int16_t codes[kSpan];
  float scale;
};

// The same with 8 bits.
struct ByteSpan {
  int8_t codes[kSpan];
  float scale;
  union {
    float total;       // against q4: the sum of the codes
    float mean_score;  // against distant keys: the query times their mean
  };
};

// [span][row], so that the rows that meet a span of weights are one linear stream.
struct Spans {
  const Span* data;
  size_t stride;
};

// With fewer rows, rounding or unpacking the right-hand operand costs more than it saves.
constexpr int kManyRows = 24;
constexpr int kMaxBand = 264;  // the rows of one call to multiply()

// What becomes of y = x * weights + bias.
enum class Epilogue {
  store,     // out = y
  add,       // out = y + operand
  silu,      // out = silu(y)
  multiply,  // out = y * operand
  gelu,      // out = gelu(y), in its tanh form
  clamped,   // the first factor of that activation in config.py
  multiply_clamped,  // out = its second factor * operand
};

struct Product {
  Matrix weights;
  Rows x;
  const Run* rounded;  // for quantised weights: x as [row][run]
  Epilogue epilogue;
  Rows operand;
  Rows out;
  Spans spans = {};  // for exact weights: x, unless the product is to be in float32
};

// Panels that are multiplied together. They lie far apart, so that each is the next piece of a long
// linear stream, which a processor prefetches best.
constexpr int kMaxStrip = 4;
struct Strip {
  int first_panel;
  int panels;
  int step;  // from one to the next, in panels
};

// The bytes that multiply() needs for itself: with a grid, for the codes of a strip.
constexpr size_t product_scratch(Format format, size_t inputs) {
  return has_grid(format) ? row_bytes_of(Format::iq4, inputs) * kPanel * kMaxStrip : 0;
}

// One KV head of one layer, in tiles of kPanel slots. A tile holds keys as [dim][slot], then values as
// [dim / kPanel][slot][kPanel]; with q8 and q4, then a scale for each key and each value.
// With q8, an element is two neighbours along the first axis of a panel: two dims of a key, or two slots of values.
// With q4 it is four, the scales are float16, and a head's bytes take the place of its dims: each run of 32 codes is
// made unsigned and packed as in kv_formats.py.
struct HeadCache {
  Format format;
  int padded_dim;
  uint8_t* data;
  size_t tile_stride;
};

constexpr int padded_head_dim(Format format, int head_dim) {
  const int multiple = format == Format::q4 ? kRun : kPanel;
  return (head_dim + multiple - 1) / multiple * multiple;
}

constexpr size_t tile_bytes(Format format, int padded_dim) {
  if (format == Format::q4) return kPanel * (padded_dim * 3 / 4 + padded_dim / 2 + 4);
  if (format == Format::q8) return 2 * kPanel * (padded_dim + 4);
  return 2 * kPanel * padded_dim * (format == Format::f32 ? 4 : 2);
}

// Neighbouring slots of one tile.
struct Block {
  int32_t tile;
  uint8_t first, count;
};

// What floats are rounded to before they are multiplied. Bytes are for distant keys; the others then get shorts.
enum class Rounding { none, shorts, bytes };

// Some queries, all heads of one group, against a list of blocks. Rows run [query][head].
struct Attention {
  HeadCache cache;
  Rows q;  // starts at the group's first head
  int queries;
  int group;
  int head_dim;
  const Block* blocks;
  int block_count;
  int begin, end;        // those that this task takes. It prefetches the next, as the same thread often goes on there
  int first_masked;      // blocks before this one are wholly visible
  const uint16_t* mask;  // a bit per slot of a tile: [head][query][block - first_masked]
  size_t mask_head_stride;
  size_t mask_query_stride;
  Rounding rounding;  // if the cache holds 16-bit floats
  float* scratch;  // attention_scratch() floats
  float* partial;  // [row][padded_dim + kPanel]: weighted values, then the top score in bits and the weights' sum

  // Blocks that all rows see, whose keys' greatest weights are wanted. The task must then take all blocks.
  int first_weighed = 0, stop_weighed = 0;
  float* greatest = nullptr;  // in bits, with room for whole chunks

  const float* sinks = nullptr;  // for the group's heads. Only one of a row's tasks has them
};

constexpr int kKeysPerChunk = kSpan;
constexpr int kBlocksPerChunk = kKeysPerChunk / kPanel;
constexpr int kLatestBlocks = 16;  // are not distant, and nor is the first chunk
constexpr int kFewestBlocksForBytes = 2 * kBlocksPerChunk + kLatestBlocks;
constexpr int kMaxRotatedDim = 512;  // of a head that is rotated before it is rounded

// For each row: its scores and its query, both of them in 16 bits, and the query in 8.
constexpr size_t attention_scratch(int rows, int padded_dim) {
  const int spans = (padded_dim + kSpan - 1) / kSpan;
  const size_t rounded_bytes = (1 + spans) * sizeof(Span) + spans * sizeof(ByteSpan);
  return rows * (kKeysPerChunk + padded_dim + rounded_bytes / sizeof(float));
}

// As in states.py.
constexpr int kJournal = 24;
struct StateSpan {
  int32_t start, tokens, source, seat, first, replayed, settled, target, journals;
};

// One sequence's part of a pass, in one recurrent layer. A state begins with the last inputs of its convolution.
constexpr int kMaxKernel = 8;
struct Stream {
  StateSpan span;
  Rows x;        // from its first new token
  Rows journal;  // its seat's
  const float* source;
  float* target;
  const float* taps;  // [kernel][channels]
  int kernel;
  int channels;
};

// The inputs of a stream's token. Those before the first have only their channels.
static inline const float* inputs_of(const Stream& s, int token) {
  if (token >= s.span.replayed) return row_of(s.x, token - s.span.replayed);
  if (token >= 0) return row_of(s.journal, (s.span.first + token) % kJournal);
  return s.source + (token + s.kernel - 1) * s.channels;
}

// One value head of a delta net.
struct DeltaHead {
  int key_dim, value_dim;
  int query, key, value, strength, decay, gate;  // its first columns among a token's inputs
  size_t state;                                  // where its [key_dim][value_dim] lie in a state
  float rate, bias;
  const float* norm;
  float eps;
  Rows out;  // from the stream's first new token
};

constexpr int kDeltaBlock = 32;   // tokens that are prepared together
constexpr int kWidestStripe = 32;  // columns of a state that go through a block together

// The state, and each token's query, key, value and result.
constexpr size_t delta_scratch(int key_dim, int value_dim) {
  const size_t keys = key_dim + kPanel, values = value_dim + kWidestStripe;
  return keys * values + 2 * kDeltaBlock * (keys + values);
}

// One variant of the kernels.
struct Kernels {
  const char* name;
  Rounding useful_rounding;

  int (*strip_width)(Format, int rows);  // what multiply() is fastest on
  void (*multiply)(const Product&, int first_row, int rows, Strip, void* scratch);
  void (*round_row)(const Matrix&, const float* x, Run* out);
  void (*round_spans)(Rows x, int rows, int width, Span* out, size_t stride);
  void (*unpack_row)(const Matrix&, int row, float* out);
  void (*norm)(const float* x, const float* weight, float eps, int width, float* out);
  void (*add_multiple)(const float* x, float factor, int width, float* out);
  void (*rotate)(float* head, const float* cos_sin, int head_dim);
  void (*store)(const HeadCache&, int slot, const float* key, const float* value, int head_dim);
  void (*attend)(const Attention&);
  void (*gate)(const float* x, const float* gates, bool is_gelu, int width, float* out);  // or else a sigmoid
  void (*cap)(const float* x, float limit, int width, float* out);
  void (*convolve)(const Stream&, int token, int first_channel, int width, float* out);
  void (*delta_rule)(const Stream&, const DeltaHead&, float* scratch);

  // For sampling. See scores.h.
  float (*top_score)(const float* scores, int count);
  float (*exponentiate)(const float* scores, int count, float top, float temperature, float* weights);
  int (*find_at_least)(const float* scores, int count, float bound, int32_t* found);
};

extern const Kernels portable_kernels;
extern const Kernels avx2_kernels;
extern const Kernels avx_vnni_kernels;
extern const Kernels avx512_kernels;
extern const Kernels avx512_vnni_kernels;
extern const Kernels neon_kernels;

}  // namespace kvchat
