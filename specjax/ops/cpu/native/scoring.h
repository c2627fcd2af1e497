// Logit processing for one node; the twin of ops/reference/sampling.py.
//
// Rows here are padded to whole vectors with -infinity.

// The child of `parent` that holds `token`, or 0 if there is none.
inline int64_t child_with(const SamplerArgs& args, int64_t sequence, int64_t parent,
                          int32_t token) {
  const int64_t base = sequence * args.nodes;
  for (int64_t node = parent + 1; node < args.counts[sequence]; ++node) {
    if (args.parents[base + node] == parent && args.tokens[base + node] == token) return node;
  }
  return 0;
}

// Calls visit(token) for each drafted token from `node` up to the root.
template <typename Visit>
void for_path(const SamplerArgs& args, int64_t sequence, int64_t node, const Visit& visit) {
  const int64_t base = sequence * args.nodes;
  for (; node > 0; node = least(args.parents[base + node], node - 1))
    visit(args.tokens[base + node]);
}

inline void penalize(const SamplerArgs& args, int64_t sequence, int64_t node, float* row) {
  const float repetition = args.repetition[sequence];
  const float frequency = args.frequency[sequence], presence = args.presence[sequence];
  if (repetition == 1 && frequency == 0 && presence == 0) return;

  // For each token: twice its count in the answer, plus one if it is in the prompt or the answer.
  int32_t* const marks = scratch<int32_t>(Scratch::kCounts, args.vocab);
  __builtin_memset(marks, 0, args.vocab * sizeof(int32_t));
  const auto mark = [&](int32_t token, bool generated) {
    if (token >= 0 && token < args.vocab) marks[token] = (marks[token] | 1) + 2 * generated;
  };
  for (int64_t i = 0; i < least(args.lengths[sequence], args.history_width); ++i) {
    mark(args.history[sequence * args.history_width + i], i >= args.prompt_lengths[sequence]);
  }
  for_path(args, sequence, node, [&](int32_t token) { mark(token, true); });

  for (int64_t token = 0; token < args.vocab; ++token) {
    if (!marks[token]) continue;
    const int32_t count = marks[token] / 2;
    const float damped = row[token] > 0 ? row[token] / repetition : row[token] * repetition;
    row[token] = damped - frequency * count - (count ? presence : 0);
  }
}

// Applies the logit bias, the penalties and the minimum length.
inline void adjust(const SamplerArgs& args, int64_t sequence, int64_t node, float* row) {
  int64_t length = args.lengths[sequence];
  for_path(args, sequence, node, [&](int32_t) { ++length; });

  const bool is_first = length == args.prompt_lengths[sequence];
  const int64_t biases =
      is_first ? args.bias_width : least(args.lasting_biases[sequence], args.bias_width);
  const int32_t* bias_ids = args.bias_ids + sequence * args.bias_width;
  for (int64_t i = 0; i < biases && bias_ids[i] != kNoToken; ++i) {
    if (bias_ids[i] < args.vocab) row[bias_ids[i]] += args.bias[sequence * args.bias_width + i];
  }
  penalize(args, sequence, node, row);

  if (length >= args.min_length[sequence]) return;
  const int32_t* stop_ids = args.stop_ids + sequence * args.stop_width;
  for (int64_t i = 0; i < args.stop_width && stop_ids[i] != kNoToken; ++i) {
    if (stop_ids[i] < args.vocab) row[stop_ids[i]] = 2 * kMasked;
  }
}

inline float row_peak(const float* row, int64_t size) {
  Floats peaks = splat(-kInfinity);
  for (int64_t i = 0; i < size; i += kLanes) peaks = larger(load(row + i), peaks);
  return max_lanes(peaks);
}

// The weight of the tokens within `gap` of the peak; without weights, their number.
inline float weight_within(const float* row, const float* weights, int64_t size, float gap) {
  Floats sums[kPanel / kLanes] = {}, total{};
  for (int64_t i = 0; i < size; i += kPanel) {
    SPECJAX_UNROLLED(v, kPanel / kLanes) {
      const Floats weight = weights ? load(weights + i + v * kLanes) : splat(1);
      sums[v] += load(row + i + v * kLanes) >= -gap ? weight : Floats{};
    }
  }
  SPECJAX_UNROLLED(v, kPanel / kLanes) total += sums[v];
  return sum_lanes(total);
}

// The least distance from the peak, up to `limit`, within which is `wanted` weight. It bisects
// the bits of a float, since positive floats are ordered as their bits are.
inline float smallest_gap(const float* row, const float* weights, int64_t size, float wanted,
                          float limit) {
  int32_t low = 0, high = load<int32_t>(&limit);
  while (low < high) {
    const int32_t middle = low + (high - low) / 2;
    if (weight_within(row, weights, size, load<float>(&middle)) >= wanted) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return load<float>(&high);
}

// How far below the peak a logit may lie and pass min-p, top-k and top-p.
inline float widest_gap(const SamplerArgs& args, int64_t sequence, float* row, int64_t size) {
  const float temperature = args.temperature[sequence], min_p = args.min_p[sequence];
  float gap = -kMasked / 2;
  if (min_p > 0) gap = __builtin_fabsf(temperature * __builtin_logf(min_p));
  if (args.top_k[sequence] > 0) gap = smallest_gap(row, nullptr, size, args.top_k[sequence], gap);
  if (args.top_p[sequence] < 1) {
    float* const weights = row + size;
    for (int64_t i = 0; i < size; i += kLanes) {
      store(weights + i, exp_of_negative(load(row + i) / temperature));
    }
    const float wanted = args.top_p[sequence] * weight_within(row, weights, size, gap);
    gap = smallest_gap(row, weights, size, wanted, gap);
  }
  return gap;
}

inline float* padded_copy(const float* values, int64_t vocab) {
  float* const row = scratch<float>(Scratch::kTask, 2 * padded(vocab));
  __builtin_memcpy(row, values, vocab * sizeof(float));
  for (int64_t i = vocab; i < padded(vocab); ++i) row[i] = -kInfinity;
  return row;
}

// As `padded_copy`, with the tokens outside the subset masked.
inline float* spread(const float* values, const TokenSubset& subset, int64_t vocab) {
  float* const row = scratch<float>(Scratch::kTask, 2 * padded(vocab));
  for (int64_t i = 0; i < vocab; i += kLanes) store(row + i, splat(kMasked));
  for (int64_t i = vocab; i < padded(vocab); ++i) row[i] = -kInfinity;
  for (int64_t i = 0; i < subset.size; ++i) {
    if (subset.tokens[i] >= 0 && subset.tokens[i] < vocab) row[subset.tokens[i]] = values[i];
  }
  return row;
}

// A node's scores in this thread's scratch memory, or null if its logits are not finite.
inline float* score_node(const SamplerArgs& args, int64_t sequence, int64_t node,
                         const TokenSubset& subset = {}) {
  const int64_t width = subset.tokens ? subset.size : args.vocab;
  const float* logits = args.logits + (sequence * args.rows + node - args.first) * width;
  if (!(largest_magnitude(logits, width) < kInfinity)) return nullptr;
  float* const row =
      subset.tokens ? spread(logits, subset, args.vocab) : padded_copy(logits, width);
  adjust(args, sequence, node, row);

  const int64_t size = padded(args.vocab);
  const float peak = row_peak(row, size), temperature = args.temperature[sequence];
  for (int64_t i = 0; i < size; i += kLanes) store(row + i, load(row + i) - peak);
  if (temperature == 0) return row;

  const float gap = widest_gap(args, sequence, row, size);
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats value = load(row + i);
    store(row + i, value >= -gap ? larger(value / temperature, splat(kMasked)) : splat(kMasked));
  }
  for (int64_t i = args.vocab; i < size; ++i) row[i] = -kInfinity;
  return row;
}

inline void score(const SamplerArgs& args, float* out) {
  parallel_for(args.batch * args.rows, [&](int64_t task) {
    const int64_t sequence = task / args.rows, node = args.first + task % args.rows;
    const float* row = node < args.counts[sequence] ? score_node(args, sequence, node) : nullptr;
    if (row) {
      __builtin_memcpy(out + task * args.vocab, row, args.vocab * sizeof(float));
    } else {
      __builtin_memset(out + task * args.vocab, 0, args.vocab * sizeof(float));
    }
  });
}
