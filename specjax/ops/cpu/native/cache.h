// The layout of a page of the KV cache, and writing to it.
//
// A head's keys are one panel whose columns are the page's slots. Its values are panels whose
// inputs are the slots. Attention is then two products with the same loop as a linear layer.
// In int8, the keys and the values are each followed by a float scale for every slot.

// One key head of one sequence, across its pages.
template <typename T>
struct HeadPages {
  static constexpr bool kScaled = std::is_same_v<T, Byte>;

  HeadPages(const KVCache& cache, const Pages& pages, int64_t sequence, int64_t head)
      : size((padded(cache.head_dim) + kScaled * sizeof(float)) * kPanel),
        head_size(cache.latent ? size : 2 * size),
        stride(cache.heads * head_size),
        base(static_cast<T*>(cache.data) + head * head_size),
        table(pages.table + sequence * pages.width) {}

  T* keys(int64_t page) const { return base + table[page] * stride; }
  T* values(int64_t page) const { return keys(page) + size; }
  float* key_scales(int64_t page) const { return reinterpret_cast<float*>(values(page)) - kPanel; }
  float* value_scales(int64_t page) const { return key_scales(page) + size / sizeof(float); }
  T& key(uint64_t slot, uint64_t i) const {
    return keys(slot / kPanel)[panel_index<T>(i, slot % kPanel)];
  }
  T& value(uint64_t slot, uint64_t i) const {
    return values(slot / kPanel)[panel_index<T>(i / kPanel * kPanel + slot % kPanel, i % kPanel)];
  }

  int64_t size, head_size, stride;
  T* base;
  const int32_t* table;
};

// Attention weighs unseen slots by zero, so every stored value must be finite. A value that is
// not is stored as zero under a NaN key, which spoils exactly the queries that see it.
template <typename T>
void write_slot(const HeadPages<T> head, int64_t slot, const float* key, const float* value,
                int64_t head_dim) {
  const bool finite = decode(encode<T>(largest_magnitude(value, head_dim))) < kInfinity;
  for (int64_t i = 0; i < head_dim; ++i) {
    head.key(slot, i) = encode<T>(finite ? key[i] : __builtin_nanf(""));
    head.value(slot, i) = encode<T>(finite ? value[i] : 0);
  }
}

inline void write_slot(const HeadPages<Byte> head, int64_t slot, const float* key,
                       const float* value, int64_t head_dim) {
  int8_t* const bytes = scratch<int8_t>(Scratch::kCounts, padded(head_dim));
  const float value_scale = quantize_row(value, head_dim, bytes);
  for (int64_t i = 0; i < head_dim; ++i) head.value(slot, i) = {bytes[i]};
  const float key_scale = quantize_row(key, head_dim, bytes);
  for (int64_t i = 0; i < head_dim; ++i) head.key(slot, i) = {bytes[i]};
  const bool finite = value_scale < kInfinity;
  head.key_scales(slot / kPanel)[slot % kPanel] = finite ? key_scale : __builtin_nanf("");
  head.value_scales(slot / kPanel)[slot % kPanel] = finite ? value_scale : 0;
}

// A key that holds its own value. If it is not finite, only its first number is stored as NaN,
// since that is no part of the value.
template <typename T>
void write_latent(const HeadPages<T> head, int64_t slot, const float* key, int64_t head_dim) {
  const bool finite = decode(encode<T>(largest_magnitude(key, head_dim))) < kInfinity;
  for (int64_t i = 0; i < head_dim; ++i) head.key(slot, i) = encode<T>(finite ? key[i] : 0);
  if (!finite) head.key(slot, 0) = encode<T>(__builtin_nanf(""));
}

inline void write_latent(const HeadPages<Byte> head, int64_t slot, const float* key,
                         int64_t head_dim) {
  int8_t* const bytes = scratch<int8_t>(Scratch::kCounts, padded(head_dim));
  head.key_scales(slot / kPanel)[slot % kPanel] = quantize_row(key, head_dim, bytes);
  for (int64_t i = 0; i < head_dim; ++i) head.key(slot, i) = {bytes[i]};
}

// Lays the values inside a page of latent keys out as a page of values is, with any scales.
template <typename T>
void extract_values(const HeadPages<T> head, int64_t page, int64_t head_dim, int64_t value_dim,
                    T* values, float* scales) {
  const T* const keys = head.keys(page);
  if (value_dim % kPanel) __builtin_memset(values, 0, padded(value_dim) * kPanel * sizeof(T));
  for (int64_t i = 0; i < value_dim; ++i) {
    const T* const from = keys + panel_index<T>(head_dim - value_dim + i, 0);
    T* const to = values + panel_index<T>(i / kPanel * kPanel, i % kPanel);
    SPECJAX_UNROLLED(slot, kPanel) to[panel_index<T>(slot, 0)] = from[panel_index<T>(0, slot)];
  }
  if constexpr (HeadPages<T>::kScaled) {
    for (int slot = 0; slot < kPanel; ++slot) {
      const float scale = head.key_scales(page)[slot];
      scales[slot] = scale < kInfinity ? scale : 0;  // a NaN must spoil the key alone
    }
  }
}

inline void write(const KVCache& cache, const AttentionMetadata& metadata, const float* keys,
                  const float* values) {
  with_cache_type(cache.format, [&](auto type) {
    using T = decltype(type);
    parallel_for(metadata.pages.batch * cache.heads, [&](int64_t task) {
      const int64_t sequence = task / cache.heads, head = task % cache.heads;
      const HeadPages<T> pages(cache, metadata.pages, sequence, head);
      const bool* live = metadata.live + sequence * metadata.queries;
      const int64_t first = metadata.pages.lengths[sequence] + metadata.nodes - metadata.queries;
      int64_t end = least(metadata.queries, metadata.pages.width * kPanel - first);
      while (end > 0 && !live[end - 1]) --end;
      for (int64_t query = 0; query < end; ++query) {
        const int64_t slot = first + query;
        // The cache starts as untouched memory, so a page is cleared when a sequence enters it.
        if (slot % kPanel == 0) {
          __builtin_memset(pages.keys(slot / kPanel), 0, pages.head_size * sizeof(T));
        }
        const int64_t row =
            ((metadata.layout.input(sequence) + query) * cache.heads + head) * cache.head_dim;
        if (!live[query]) continue;
        if (cache.latent) {
          write_latent(pages, slot, keys + row, cache.head_dim);
        } else {
          write_slot(pages, slot, keys + row, values + row, cache.head_dim);
        }
      }
    });
  });
}

// Moves node path[d] to the d-th slot after the prefix.
inline void compact_layer(const KVCache& cache, const Pages& table, const int32_t* path,
                          int64_t depth) {
  with_cache_type(cache.format, [&](auto type) {
    for (int64_t sequence = 0; sequence < table.batch; ++sequence) {
      for (int64_t level = 0; level < depth; ++level) {
        const int64_t to = table.lengths[sequence] + level;
        const int64_t from = table.lengths[sequence] + path[sequence * depth + level];
        if (from <= to || from >= table.width * kPanel) continue;
        for (int64_t head = 0; head < cache.heads; ++head) {
          const HeadPages<decltype(type)> pages(cache, table, sequence, head);
          for (int64_t i = 0; i < cache.head_dim; ++i) {
            pages.key(to, i) = pages.key(from, i);
            if (!cache.latent) pages.value(to, i) = pages.value(from, i);
          }
          if constexpr (HeadPages<decltype(type)>::kScaled) {
            const int64_t page = from / kPanel, slot = from % kPanel;
            pages.key_scales(to / kPanel)[to % kPanel] = pages.key_scales(page)[slot];
            if (cache.latent) continue;
            pages.value_scales(to / kPanel)[to % kPanel] = pages.value_scales(page)[slot];
          }
        }
      }
    }
  });
}

inline void compact_kv(const KVCache* caches, int64_t layers, const Pages& table,
                       const int32_t* path, int64_t depth) {
  parallel_for(layers, [&](int64_t layer) { compact_layer(caches[layer], table, path, depth); });
}
