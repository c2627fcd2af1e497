// Paged attention for the nodes of a tree.
//
// A node's result equals, bit for bit, that of the same tokens decoded one at a time: unseen slots
// add exact zeros, and the softmax sums a node's ancestors as if they lay side by side.

// The most (query, head) pairs that share one pass over a key head's pages.
constexpr int64_t kAttentionRows = 24;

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

inline View view_of(const AttentionArgs& args, int64_t sequence, int64_t query) {
  const AttentionMetadata& metadata = args.metadata;
  const int32_t* positions = args.positions + sequence * metadata.nodes;
  const int64_t position = positions[metadata.nodes - metadata.queries + query];
  return {metadata.pages.lengths[sequence], metadata.nodes,
          args.window ? most(position - args.window + 1, 0) : 0,
          args.mask + (sequence * metadata.queries + query) * metadata.nodes, positions};
}

// All the query heads that read one key head, for `count` live queries of one sequence.
template <typename T>
void attend_queries(const AttentionArgs& args, int64_t sequence, int64_t head,
                    const int64_t* queries, int64_t count) {
  const int64_t head_dim = args.cache.head_dim, chunks = divide_up(head_dim, kPanel);
  const int64_t group = args.heads / args.cache.heads, rows = count * group, stride = rows * kPanel;
  const RowLayout& layout = args.metadata.layout;
  const float* const inputs = args.q + layout.input(sequence) * args.heads * head_dim;
  float* const outputs = args.out + layout.output(sequence) * args.heads * head_dim;
  const auto offset_of = [&](int64_t row) {
    return (queries[row / group] * args.heads + head * group + row % group) * head_dim;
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
            load_some(inputs + offset_of(row) + i, head_dim - i) * args.scale);
    }
  }

  const HeadPages<T> pages(args.cache, args.metadata.pages, sequence, head);
  for (int64_t page = first_page; page < end_page; ++page) {
    const T* next = page + 1 < end_page ? pages.keys(page + 1) : pages.values(first_page);
    float* const out = scores + (page - first_page) * stride;
    multiply<T>({q, stride, pages.keys(page), chunks, out, false, next}, rows);
    if constexpr (HeadPages<T>::kScaled) scale_slots(out, rows, pages.key_scales(page));
  }
  for (int64_t row = 0; row < rows; ++row) {
    const ScoreRow score_row{scores + row * kPanel, stride, first_page, end_page};
    hide_unseen(score_row, views[row / group]);
    const float* sink = args.sinks ? args.sinks + head * group + row % group : nullptr;
    totals[row] = exponentiate(score_row, views[row / group], sink);
  }
  for (int64_t page = first_page; page < end_page; ++page) {
    const T* next = pages.values(least(page + 1, end_page - 1));
    float* const weights = scores + (page - first_page) * stride;
    if constexpr (HeadPages<T>::kScaled) scale_slots(weights, rows, pages.value_scales(page));
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const int64_t offset = chunk * kPanel * kPanel;
      multiply<T>({weights, stride, pages.values(page) + offset, 1, sums + chunk * stride,
                   page > first_page, next + offset},
                  rows);
    }
  }

  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < head_dim; i += kLanes) {
      const Floats sum = load(sums + i / kPanel * stride + row * kPanel + i % kPanel);
      store_some(outputs + offset_of(row) + i, sum / totals[row], head_dim - i);
    }
  }
}

inline void attend(const AttentionArgs& args) {
  const AttentionMetadata& metadata = args.metadata;
  const int64_t group = args.heads / args.cache.heads;
  const int64_t block = most(kAttentionRows / group, 1),
                blocks = divide_up(metadata.queries, block);
  parallel_for(metadata.pages.batch * args.cache.heads * blocks, [&](int64_t task) {
    const int64_t first = task % blocks * block, head = task / blocks % args.cache.heads;
    const int64_t sequence = task / blocks / args.cache.heads;
    int64_t queries[kAttentionRows], count = 0;
    for (int64_t query = first; query < least(first + block, metadata.queries); ++query) {
      if (metadata.live[sequence * metadata.queries + query]) queries[count++] = query;
    }
    if (count == 0) return;
    with_cache_type(args.cache.format, [&](auto type) {
      attend_queries<decltype(type)>(args, sequence, head, queries, count);
    });
  });
}
