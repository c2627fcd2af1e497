// What each kernel takes, and the table of kernels that every instruction set fills in.
#pragma once

#include <cstddef>
#include <cstdint>

namespace specjax {

// Columns in a weight panel, slots in a cache page, and the unit that inner sizes are padded to.
constexpr int kPanel = 32;
constexpr float kMasked = -1e30f;
constexpr int32_t kNoToken = -1;

enum class Format : int32_t { kFloat32, kBFloat16, kFloat16, kInt8, kE4M3, kE8M0 };
// What a matrix holds in place of numbers of its `format`. See coded.h.
enum class Codes : int32_t { kNone, kInt8, kE4M3, kInt4, kE2M1 };

// The scales and any zero points of a matrix of codes: [panels][groups][kPanel]. The zero points
// of four-bit codes lie two groups to a byte, with the even group's in the low bits.
struct Groups {
  Format format;  // of the scales
  const void* scales;
  const int8_t* zeros;
  int64_t size, count;  // 0 if there are no groups
};

struct Matrix {
  Format format;
  void* panels;
  float* scales;  // one per output, unless the panels hold floats
  int64_t outputs, inputs;
  Codes codes;
  Groups groups;
  bool rounds_inputs;  // whether four-bit codes are multiplied by inputs in int8
};

// To int8 or, with room for `group_scales` and `zeros`, to int4. All arrays have a row an output.
struct QuantizeArgs {
  const void* source;
  Format format;
  int64_t outputs, inputs;
  int8_t* codes;
  float* row_scales;
  int8_t *group_scales, *zeros;
};

struct LinearArgs {
  Matrix matrix;
  const float *x, *bias, *residual;  // bias and residual may be null
  const bool* live;
  float* out;
  int64_t rows;
};

struct RowArgs {
  const float* x;
  const bool* live;
  float* out;
  int64_t rows, width;  // the width of `out`
};

// One layer's KV cache: [pages][heads][keys, values][padded head_dim * kPanel, then any scales]
// A latent cache has keys alone. A value is then the last numbers of its key.
struct KVCache {
  Format format;
  void* data;
  int64_t heads, head_dim;
  bool latent;
};

// Each sequence's page table, of `width` entries, and the length of its cached prefix.
struct Pages {
  const int32_t *table, *lengths;
  int64_t batch, width;
};

// Where each sequence's rows lie in the activations. In a rectangle, `offsets` is null. In a group
// of a packed pass, the inputs are the flat tokens of all groups, and the output is this group's.
struct RowLayout {
  const int32_t* offsets;  // of each sequence's first row in the inputs
  int64_t rows;            // the most that a sequence has

  int64_t input(int64_t sequence) const { return offsets ? offsets[sequence] : sequence * rows; }
  int64_t output(int64_t sequence) const { return input(sequence) - input(0); }
};

// A pass computes the last `queries` of the `nodes` nodes that follow each cached prefix.
struct AttentionMetadata {
  Pages pages;
  const bool* live;
  int64_t queries, nodes;
  RowLayout layout;
};

struct AttentionArgs {
  KVCache cache;
  AttentionMetadata metadata;
  const float* q;
  const int32_t* positions;
  const bool* mask;
  const float* sinks;  // one for each query head, or null
  float* out;
  int64_t heads, value_dim, window;  // a window of 0 is no window
  float scale, cap;                  // of the scores; a cap of 0 is no cap
};

// The memories are [seats][heads][key_dim][value_dim]. A new sequence starts from zeros.
struct RecurrentArgs {
  float* memories;
  const int32_t *seats, *lengths;
  const float *queries, *keys, *values, *log_decays, *rates;
  const bool* live;
  int64_t batch, rows, heads, key_heads, key_dim, value_dim;
  RowLayout layout;
};

// Logits for `rows` nodes of each tree, from node `first`, with all that processing them needs.
struct SamplerArgs {
  const float* logits;
  const int32_t *tokens, *parents, *counts;
  const int32_t *history, *lengths, *prompt_lengths;
  const float *temperature, *top_p, *min_p, *repetition, *frequency, *presence, *bias;
  const int32_t *top_k, *min_length, *lasting_biases, *stop_ids, *bias_ids;
  int64_t batch, rows, first, nodes, vocab, history_width, stop_width, bias_width;
};

// The tokens that a row of logits is for. If `tokens` is null, they are the whole vocabulary.
struct TokenSubset {
  const int32_t* tokens;
  int64_t size;
};

struct PickArgs {
  const float* scores;
  const bool* live;
  const float* temperature;
  const uint32_t* keys;
  int32_t* out;  // all the tokens, then the bits of all their probabilities
  int64_t batch, rows, vocab, count;
};

struct Kernels {
  void (*quantize)(const QuantizeArgs&);
  void (*pack)(const void* source, const Matrix& packed);
  void (*embed)(const Matrix&, const int32_t* tokens, int64_t count, float* out);
  void (*linear)(const LinearArgs&);
  void (*rms_norm)(const RowArgs&, const float* weight, int64_t size, float epsilon);
  void (*layer_norm)(const RowArgs&, const float* weight, const float* bias, float epsilon);
  void (*swiglu)(const RowArgs&);
  void (*apply_rope)(const RowArgs&, const float* cos, const float* sin, int64_t head_dim,
                     int64_t pairs, int64_t x_width);
  void (*write)(const KVCache&, const AttentionMetadata&, const float* keys, const float* values);
  void (*compact_kv)(const KVCache*, int64_t layers, const Pages&, const int32_t* path,
                     int64_t depth);
  void (*attend)(const AttentionArgs&);
  void (*gated_delta_rule)(const RecurrentArgs&, const bool* mask, float* out);
  void (*update_state)(const RecurrentArgs&);
  void (*score)(const SamplerArgs&, float* out);
  void (*pick)(const PickArgs&);
  void (*draft)(const SamplerArgs&, const TokenSubset&, const uint32_t* keys, int64_t count,
                int32_t* out);
  void (*sample)(const SamplerArgs&, const uint32_t* keys, int32_t* out);
};

extern const Kernels kPortable, kAvx2, kAvx512, kAvx512Vnni;

const Kernels& active_kernels();

}  // namespace specjax
