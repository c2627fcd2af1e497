// Paged attention for the nodes of a tree.
//
// A node's result equals, bit for bit, that of the same tokens decoded one at a time: unseen slots
// add exact zeros, and the softmax sums a node's ancestors as if they lay side by side.

// The most (query, head) pairs that share one pass over a key head's pages.
constexpr int64_t kAttentionRows = 24;
// More query heads than this for one key head, as in latent attention, make several tasks.
constexpr int64_t kTaskHeads = 64;

// One query head's scores, which lie kPanel to a page.
struct ScoreRow {
  float* first;
  int64_t page_stride, first_page, end_page;

  float* page(int64_t number) const { return first + (number - first_page) * page_stride; }
  float& at(uint64_t slot) const { return page(slot / kPanel)[slot % kPanel]; }
};

// What one node attends to: the prefix from position `oldest`, and the nodes in `mask`.
struct View {
  int64_t prefix, nodes, oldest;
  const bool* mask;
  const int32_t* positions;
};

inline void hide_unseen(const ScoreRow& row, const View& view) {
  for (int64_t slot = row.first_page * kPanel; slot < least(view.oldest, view.prefix); ++slot) {
    row.at(slot) = -kInfinity;
  }
  for (int64_t node = 0; view.prefix + node < row.end_page * kPanel; ++node) {
    const bool seen = node < view.nodes && view.mask[node] && view.positions[node] >= view.oldest;
    if (!seen) row.at(view.prefix + node) = -kInfinity;
  }
}

// Turns scores into unnormalised weights and returns their sum, with that of the sink if any.
inline float exponentiate(const ScoreRow& row, const View& view, const float* sink) {
  constexpr int kVectors = kPanel / kLanes;
  Floats peaks = splat(-kInfinity);
  for (int64_t page = row.first_page; page < row.end_page; ++page) {
    SPECJAX_UNROLLED(v, kVectors) peaks = larger(load(row.page(page) + v * kLanes), peaks);
  }
  const float peak = max_lanes(peaks);

  const int64_t whole_pages = view.prefix / kPanel;
  Floats sums[kVectors] = {};
  for (int64_t page = row.first_page; page < row.end_page; ++page) {
    SPECJAX_UNROLLED(v, kVectors) {
      const Floats weights = exp_of_negative(load(row.page(page) + v * kLanes) - peak);
      store(row.page(page) + v * kLanes, weights);
      if (page < whole_pages) sums[v] += weights;
    }
  }

  // The visible slots after the whole pages go to the lanes that they would have in plain decoding.
  float lanes[kPanel];
  SPECJAX_UNROLLED(v, kVectors) store(lanes + v * kLanes, sums[v]);
  const int64_t end = least(view.prefix + view.nodes, row.end_page * kPanel);
  uint64_t place = 0;
  for (int64_t slot = whole_pages * kPanel; slot < end; ++slot) {
    if (slot < view.prefix || view.mask[slot - view.prefix])
      lanes[place++ % kPanel] += row.at(slot);
  }
  Floats total{};
  SPECJAX_UNROLLED(v, kVectors) total += load(lanes + v * kLanes);
  return sink ? sum_lanes(total) + __builtin_expf(*sink - peak) : sum_lanes(total);
}

// Multiplies each row's scores on one page by the scales of its slots.
inline void scale_slots(float* scores, int64_t rows, const float* scales) {
  for (int64_t i = 0; i < rows * kPanel; i += kLanes) {
    store(scores + i, load(scores + i) * load(scales + i % kPanel));
  }
}

// Replaces each score s by cap * tanh(s / cap).
inline void cap_scores(float* scores, int64_t count, float cap) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats score = load(scores + i);
    const Floats decay = exp_of_negative((score < 0 ? score : -score) * (2 / cap));
    const Floats size = cap * (1 - decay) / (1 + decay);
    store(scores + i, score < 0 ? -size : size);
  }
}

inline View view_of(const AttentionArgs& args, int64_t sequence, int64_t query) {
  const AttentionMetadata& metadata = args.metadata;
  const int32_t* positions = args.positions + sequence * metadata.nodes;
  const int64_t position = positions[metadata.nodes - metadata.queries + query];
  return {metadata.pages.lengths[sequence], metadata.nodes,
          args.window ? most(position - args.window + 1, 0) : 0,
          args.mask + (sequence * metadata.queries + query) * metadata.nodes, positions};
}

// Consecutive query heads that read one key head.
struct HeadGroup {
  int64_t key_head, first, size;
};

// A group of heads, for `count` live queries of one sequence.
template <typename T>
void attend_queries(const AttentionArgs& args, int64_t sequence, HeadGroup heads,
                    const int64_t* queries, int64_t count) {
  const int64_t head_dim = args.cache.head_dim, chunks = divide_up(head_dim, kPanel);
  const int64_t value_dim = args.value_dim, value_chunks = divide_up(value_dim, kPanel);
  const int64_t group = heads.size, rows = count * group, stride = rows * kPanel;
  const bool latent = args.cache.latent;
  const RowLayout& layout = args.metadata.layout;
  const float* const inputs = args.q + layout.input(sequence) * args.heads * head_dim;
  float* const outputs = args.out + layout.output(sequence) * args.heads * value_dim;
  const auto vector_of = [&](int64_t row) {
    return queries[row / group] * args.heads + heads.first + row % group;
  };

  View views[kAttentionRows];
  int64_t begin = args.metadata.pages.lengths[sequence], end = 0;
  for (int64_t i = 0; i < count; ++i) {
    View& view = views[i] = view_of(args, sequence, queries[i]);
    while (view.nodes > 0 && !view.mask[view.nodes - 1]) --view.nodes;
    begin = least(begin, view.oldest);
    end = most(end, view.prefix + view.nodes);
  }
  const int64_t first_page = begin / kPanel;
  const int64_t end_page = least(divide_up(end, kPanel), args.metadata.pages.width);

  float* const q =
      scratch<float>(Scratch::kTask, (2 * chunks + 1 + end_page - first_page) * stride);
  float* const sums = q + chunks * stride;
  float* const totals = sums + chunks * stride;
  float* const scores = totals + stride;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < chunks * kPanel; i += kLanes) {
      store(q + i / kPanel * stride + row * kPanel + i % kPanel,
            load_some(inputs + vector_of(row) * head_dim + i, head_dim - i) * args.scale);
    }
  }

  const HeadPages<T> pages(args.cache, args.metadata.pages, sequence, heads.key_head);
  for (int64_t page = first_page; page < end_page; ++page) {
    const T* first_values = latent ? pages.keys(first_page) : pages.values(first_page);
    const T* next = page + 1 < end_page ? pages.keys(page + 1) : first_values;
    float* const out = scores + (page - first_page) * stride;
    multiply<T>({q, stride, pages.keys(page), chunks, out, false, next}, rows);
    if constexpr (HeadPages<T>::kScaled) scale_slots(out, rows, pages.key_scales(page));
    if (args.cap > 0) cap_scores(out, stride, args.cap);
  }
  for (int64_t row = 0; row < rows; ++row) {
    const ScoreRow score_row{scores + row * kPanel, stride, first_page, end_page};
    hide_unseen(score_row, views[row / group]);
    const float* sink = args.sinks ? args.sinks + heads.first + row % group : nullptr;
    totals[row] = exponentiate(score_row, views[row / group], sink);
  }
  T* const extracted = latent ? scratch<T>(Scratch::kCounts, padded(value_dim) * kPanel) : nullptr;
  float extracted_scales[kPanel];
  for (int64_t page = first_page; page < end_page; ++page) {
    const int64_t next_page = least(page + 1, end_page - 1);
    const T* next = latent ? pages.keys(next_page) : pages.values(next_page);
    if (latent) extract_values(pages, page, head_dim, value_dim, extracted, extracted_scales);
    const T* const values = latent ? extracted : pages.values(page);
    float* const weights = scores + (page - first_page) * stride;
    if constexpr (HeadPages<T>::kScaled) {
      scale_slots(weights, rows, latent ? extracted_scales : pages.value_scales(page));
    }
    for (int64_t chunk = 0; chunk < value_chunks; ++chunk) {
      const int64_t offset = chunk * kPanel * kPanel;
      multiply<T>({weights, stride, values + offset, 1, sums + chunk * stride, page > first_page,
                   next + offset},
                  rows);
    }
  }

  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < value_dim; i += kLanes) {
      const Floats sum = load(sums + i / kPanel * stride + row * kPanel + i % kPanel);
      store_some(outputs + vector_of(row) * value_dim + i, sum / totals[row], value_dim - i);
    }
  }
}

inline void attend(const AttentionArgs& args) {
  const AttentionMetadata& metadata = args.metadata;
  const int64_t group = args.heads / args.cache.heads, parts = divide_up(group, kTaskHeads);
  const int64_t groups = args.cache.heads * parts;
  const int64_t block = most(kAttentionRows / group, 1),
                blocks = divide_up(metadata.queries, block);
  parallel_for(metadata.pages.batch * groups * blocks, [&](int64_t task) {
    const int64_t first = task % blocks * block, sequence = task / blocks / groups;
    const int64_t key_head = task / blocks % groups / parts;
    const int64_t member = task / blocks % parts * kTaskHeads;
    const HeadGroup heads{key_head, key_head * group + member, least(kTaskHeads, group - member)};
    int64_t queries[kAttentionRows], count = 0;
    for (int64_t query = first; query < least(first + block, metadata.queries); ++query) {
      if (metadata.live[sequence * metadata.queries + query]) queries[count++] = query;
    }
    if (count == 0) return;
    with_cache_type(args.cache.format, [&](auto type) {
      attend_queries<decltype(type)>(args, sequence, heads, queries, count);
    });
  });
}
