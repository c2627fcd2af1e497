// Gumbel-max sampling. The noise is that of core/noise.py, and must never change.

SPECJAX_INLINE Words mix(Words x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

SPECJAX_INLINE Floats gumbel(const uint32_t* key, Words tokens) {
  const Words bits = mix(mix(tokens + key[0]) + key[1]);
  Floats u = (to_floats((Ints)(bits >> 1)) + 0.5f) * 0x1p-31f;
  u = u < 1 - 0x1p-24f ? u : splat(1 - 0x1p-24f);
  const Floats series = u * (1 + u * (1 / 2.f + u * (1 / 3.f + u * (1 / 4.f + u * (1 / 5.f)))));
  return -log_of_positive(u < 1 / 32.f ? series : -log_of_positive(1 - u));
}

inline void add_noise(float* row, int64_t size, const uint32_t* key) {
  Words tokens = (Words)lane_numbers();
  for (int64_t i = 0; i < size; i += kLanes, tokens += kLanes) {
    store(row + i, load(row + i) + gumbel(key, tokens));
  }
}

// The index of the largest value; of equal ones, the first.
inline int32_t best_token(const float* row, int64_t size) {
  const float peak = row_peak(row, size);
  Ints first = Ints{} + INT32_MAX, tokens = lane_numbers();
  for (int64_t i = 0; i < size; i += kLanes, tokens += kLanes) {
    const Ints here = load(row + i) == peak ? tokens : first;
    first = here < first ? here : first;
  }
  int64_t best = size - 1;
  for (int lane = 0; lane < kLanes; ++lane) best = least(best, first[lane]);
  return best;
}

// A row is searched through the peaks of its blocks, so each further pick costs little.
constexpr int64_t kPickBlock = 256;

inline void pick_from(float* row, int64_t vocab, int64_t count, int32_t* tokens, int32_t* probs) {
  const int64_t size = padded(vocab), blocks = divide_up(size, kPickBlock);
  const auto width = [&](int64_t block) { return least(kPickBlock, size - block * kPickBlock); };
  float* const peaks = row + size;
  for (int64_t block = 0; block < padded(blocks); ++block) {
    peaks[block] = block < blocks ? row_peak(row + block * kPickBlock, width(block)) : -kInfinity;
  }

  const float peak = row_peak(peaks, padded(blocks));
  Floats sums{};
  for (int64_t block = 0; block < blocks; ++block) {
    if (peaks[block] < peak - 20) continue;  // too light to change a float32 sum
    for (int64_t i = 0; i < width(block); i += kLanes) {
      sums += exp_of_negative(load(row + block * kPickBlock + i) - peak);
    }
  }
  const float total = sum_lanes(sums);

  for (int64_t rank = 0; rank < count; ++rank) {
    const int64_t block = least(best_token(peaks, padded(blocks)), blocks - 1);
    float* const values = row + block * kPickBlock;
    const int64_t token = least(block * kPickBlock + best_token(values, width(block)), vocab - 1);
    tokens[rank] = token;
    store(probs + rank, __builtin_expf(row[token] - peak) / total);
    row[token] = -kInfinity;
    peaks[block] = row_peak(values, width(block));
  }
}

inline void pick(const PickArgs& args) {
  const int64_t rows = args.batch * args.rows;
  __builtin_memset(args.out, 0, 2 * rows * args.count * sizeof(int32_t));
  parallel_for(rows, [&](int64_t task) {
    if (!args.live[task]) return;
    float* const row = padded_copy(args.scores + task * args.vocab, args.vocab);
    if (args.temperature[task / args.rows] > 0) {
      add_noise(row, padded(args.vocab), args.keys + 2 * task);
    }
    int32_t* const tokens = args.out + task * args.count;
    pick_from(row, args.vocab, args.count, tokens, tokens + rows * args.count);
  });
}

// `score` and then `pick`, with no copy between them. A row that is not finite gets no candidates.
inline void draft(const SamplerArgs& args, const TokenSubset& subset, const uint32_t* keys,
                  int64_t count, int32_t* out) {
  const int64_t rows = args.batch * args.rows;
  __builtin_memset(out, 0, 2 * rows * count * sizeof(int32_t));
  parallel_for(rows, [&](int64_t task) {
    const int64_t sequence = task / args.rows, node = args.first + task % args.rows;
    if (node >= args.counts[sequence]) return;
    float* const row = score_node(args, sequence, node, subset);
    if (!row) return;
    if (args.temperature[sequence] > 0) add_noise(row, padded(args.vocab), keys + 2 * task);
    int32_t* const tokens = out + task * count;
    pick_from(row, args.vocab, count, tokens, tokens + rows * count);
  });
}

// Samples at each root, and goes on to a child while the sampled token is that child's draft.
// No other node is scored.
inline void sample(const SamplerArgs& args, const uint32_t* keys, int32_t* out) {
  parallel_for(args.batch, [&](int64_t sequence) {
    const int64_t base = sequence * args.nodes, size = padded(args.vocab);
    for (int64_t node = 0; node < args.nodes; ++node) out[base + node] = kNoToken;
    if (args.counts[sequence] == 0) return;
    int64_t node = 0;
    do {
      float* const row = score_node(args, sequence, node);
      if (!row) return;
      if (args.temperature[sequence] > 0) add_noise(row, size, keys + 2 * (base + node));
      out[base + node] = least(best_token(row, size), args.vocab - 1);
      node = child_with(args, sequence, node, out[base + node]);
    } while (node > 0);
  });
}
