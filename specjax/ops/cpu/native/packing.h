// Into and out of panels: packing a matrix at load time, and reading rows of an embedding.

template <typename T>
void place_column(const T* row, int64_t inputs, T* panel, int64_t column) {
  const int64_t whole = inputs - inputs % kGroup<T>;
  for (int64_t i = 0; i < whole; i += kGroup<T>) {
    __builtin_memcpy(panel + i * kPanel + column * kGroup<T>, row + i, sizeof(T) * kGroup<T>);
  }
  if (whole < inputs) panel[panel_index<T>(whole, column)] = row[whole];
}

// `source` is [outputs][inputs], in the packed format. The panels start zeroed.
inline void pack(const void* source, const Matrix& packed) {
  const int64_t inputs = packed.inputs, panel_size = padded(inputs) * kPanel;
  constexpr int64_t kStretch = kStretchChunks * kPanel;
  const auto pack_as = [&](auto type) {
    using T = decltype(type);
    parallel_for(divide_up(packed.outputs, kPanel), [&](int64_t panel) {
      const T* const rows = static_cast<const T*>(source) + panel * kPanel * inputs;
      T* const target = static_cast<T*>(packed.panels) + panel * panel_size;
      const int64_t columns = least(kPanel, packed.outputs - panel * kPanel);
      // A stretch at a time, so that what is being written stays in L1.
      for (int64_t first = 0; first < inputs; first += kStretch) {
        for (int64_t column = 0; column < columns; ++column) {
          place_column(rows + column * inputs + first, least(kStretch, inputs - first),
                       target + first * kPanel, column);
        }
      }
    });
  };
  if (packed.format == Format::kE4M3) return pack_as(Byte{});  // as all codes of eight bits
  with_type(packed.format, pack_as);
}

inline void embed_coded(const Matrix& matrix, int64_t token, float* out) {
  alignas(64) float weights[kPanel * kPanel];
  for (int64_t i = 0; i < matrix.inputs; ++i) {
    if (i % kPanel == 0) decode_chunk(matrix, token / kPanel, i / kPanel, weights);
    out[i] = weights[i % kPanel * kPanel + token % kPanel] * matrix.scales[token];
  }
}

inline void embed(const Matrix& matrix, const int32_t* tokens, int64_t count, float* out) {
  with_type(matrix.format, [&](auto type) {
    using T = decltype(type);
    parallel_for(count, [&](int64_t row) {
      const int64_t token = least(most(tokens[row], 0), matrix.outputs - 1);
      if (matrix.codes != Codes::kNone)
        return embed_coded(matrix, token, out + row * matrix.inputs);
      const T* panel =
          static_cast<const T*>(matrix.panels) + token / kPanel * padded(matrix.inputs) * kPanel;
      const float scale = matrix.scales ? matrix.scales[token] : 1;
      for (int64_t i = 0; i < matrix.inputs; ++i) {
        out[row * matrix.inputs + i] = decode(panel[panel_index<T>(i, token % kPanel)]) * scale;
      }
    });
  });
}
