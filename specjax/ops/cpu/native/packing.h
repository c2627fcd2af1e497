// Into and out of panels: packing a matrix at load time, and reading rows of an embedding.

// Quantises a row to int8 and returns its scale. A `scale` of 0 asks for one to be computed.
template <typename Source>
float quantize_row(const Source* row, int64_t inputs, float scale, int8_t* out) {
  float* const values = scratch<float>(Scratch::kTask, inputs);
  for (int64_t i = 0; i < inputs; ++i) values[i] = decode(row[i]);
  if (scale == 0) scale = largest_magnitude(values, inputs) / 127;
  for (int64_t i = 0; i < inputs; i += kLanes) {
    const Ints rounded =
        scale > 0 ? round_to_ints(load_some(values + i, inputs - i) / scale) : Ints{};
    store(out + i, __builtin_convertvector(rounded, Bytes));
  }
  return scale;
}

template <typename T>
void place_column(const T* row, int64_t inputs, T* panel, int64_t column) {
  const int64_t whole = inputs - inputs % kGroup<T>;
  for (int64_t i = 0; i < whole; i += kGroup<T>) {
    __builtin_memcpy(panel + i * kPanel + column * kGroup<T>, row + i, sizeof(T) * kGroup<T>);
  }
  if (whole < inputs) panel[panel_index<T>(whole, column)] = row[whole];
}

// `source` is [outputs][inputs], in the packed format unless that is int8. The panels start zeroed.
inline void pack(const void* source, Format format, const Matrix& packed) {
  const int64_t inputs = packed.inputs, panel_size = padded(inputs) * kPanel;
  with_float_type(format, [&](auto type) {
    using Source = decltype(type);
    parallel_for(divide_up(packed.outputs, kPanel), [&](int64_t panel) {
      for (int64_t column = 0; column < least(kPanel, packed.outputs - panel * kPanel); ++column) {
        const int64_t output = panel * kPanel + column;
        const Source* row = static_cast<const Source*>(source) + output * inputs;
        if (packed.format == Format::kInt8) {
          int8_t* const bytes = scratch<int8_t>(Scratch::kCounts, padded(inputs));
          packed.scales[output] = quantize_row(row, inputs, packed.scales[output], bytes);
          place_column(bytes, inputs, static_cast<int8_t*>(packed.panels) + panel * panel_size,
                       column);
        } else {
          place_column(row, inputs, static_cast<Source*>(packed.panels) + panel * panel_size,
                       column);
        }
      }
    });
  });
}

inline void embed(const Matrix& matrix, const int32_t* tokens, int64_t count, float* out) {
  with_type(matrix.format, [&](auto type) {
    using T = decltype(type);
    parallel_for(count, [&](int64_t row) {
      const int64_t token = least(most(tokens[row], 0), matrix.outputs - 1);
      const T* panel =
          static_cast<const T*>(matrix.panels) + token / kPanel * padded(matrix.inputs) * kPanel;
      const float scale = matrix.scales ? matrix.scales[token] : 1;
      for (int64_t i = 0; i < matrix.inputs; ++i) {
        out[row * matrix.inputs + i] = decode(panel[panel_index<T>(i, token % kPanel)]) * scale;
      }
    });
  });
}
