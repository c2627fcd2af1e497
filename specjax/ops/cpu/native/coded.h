// Matrices of quantised codes: weight = (the code's value - zero point) * the scale of its group.
//
// A chunk is kPanel inputs of a panel. Eight-bit codes lie input by input. Four-bit codes lie in
// words, one for each column and 8 inputs: byte k has input k in its low bits, and 4 + k in its
// high.

constexpr int kInt4Zero = 8;
constexpr int kGroupUnit = 16;  // divides the size of every group

constexpr int64_t chunk_bytes(Codes codes) {
  return codes == Codes::kInt4 || codes == Codes::kE2M1 ? kPanel * kPanel / 2 : kPanel * kPanel;
}

SPECJAX_INLINE const uint8_t* chunk_of(const Matrix& matrix, int64_t panel, int64_t chunk) {
  const int64_t index = panel * divide_up(matrix.inputs, kPanel) + chunk;
  return static_cast<const uint8_t*>(matrix.panels) + index * chunk_bytes(matrix.codes);
}

// E4M3's bits are those of a float16 that is 256 times smaller.
SPECJAX_INLINE Floats load_e4m3(const void* source) {
  const Shorts halves = (load_bytes_as_shorts(source) << 7) & int16_t(0xbf80);
  return load_halves(&halves) * 256;
}

SPECJAX_INLINE Floats e2m1_values(Words codes) {
  const Words size = codes & 7;
  const Floats values =
      size < 2 ? to_floats((Ints)size) * 0.5f : (Floats)((size << 22) + (126u << 23));
  return (Floats)((Words)values | (codes & 8) << 28);
}

// The scales of kLanes columns, from `index` among all of the matrix's.
SPECJAX_INLINE Floats load_scales(const Groups& groups, int64_t index) {
  const uint8_t* const bytes = static_cast<const uint8_t*>(groups.scales);
  switch (groups.format) {
    case Format::kE4M3:
      return load_e4m3(bytes + index);
    case Format::kFloat16:
      return load_halves(bytes + 2 * index);
    case Format::kE8M0:
      return (Floats)(((Words)load_bytes_as_ints(bytes + index) & 0xff) << 23);
    case Format::kBFloat16:
      return (Floats)((Words) __builtin_convertvector(load<Shorts>(bytes + 2 * index), Ints) << 16);
    default:
      return load(bytes + 4 * index);
  }
}

template <Codes kCodes>
SPECJAX_INLINE Ints load_zeros(const Groups& groups, int64_t panel, int64_t group, int column) {
  if constexpr (kCodes == Codes::kInt8) {
    return load_bytes_as_ints(groups.zeros + (panel * groups.count + group) * kPanel + column);
  }
  const int64_t pair = panel * ((groups.count + 1) >> 1) + (group >> 1);
  return load_bytes_as_ints(groups.zeros + pair * kPanel + column) >> (int(group & 1) * 4) & 15;
}

template <Codes kCodes>
SPECJAX_INLINE Floats load_values(const uint8_t* chunk, int input, int column) {
  if constexpr (kCodes == Codes::kInt8) return load_bytes(chunk + input * kPanel + column);
  if constexpr (kCodes == Codes::kE4M3) return load_e4m3(chunk + input * kPanel + column);
  const Words word = load<Words>(chunk + (input / 8 * kPanel + column) * 4);
  const Words codes = word >> (input % 4 * 8 + input % 8 / 4 * 4) & 15;
  return kCodes == Codes::kE2M1 ? e2m1_values(codes) : to_floats((Ints)codes);
}

template <Codes kCodes>
void decode_chunk_of(const Matrix& matrix, int64_t panel, int64_t chunk, float* weights) {
  const Groups& groups = matrix.groups;
  const uint8_t* const codes = chunk_of(matrix, panel, chunk);
  SPECJAX_UNROLLED(part, kPanel / kGroupUnit) {
    const int first = part * kGroupUnit;
    const int64_t group = groups.size ? (chunk * kPanel + first) / groups.size : 0;
    for (int column = 0; column < kPanel; column += kLanes) {
      const int64_t index = (panel * groups.count + group) * kPanel + column;
      const Floats scales = groups.size ? load_scales(groups, index) : splat(1);
      const Floats zeros = groups.zeros
                               ? to_floats(load_zeros<kCodes>(groups, panel, group, column))
                               : splat(kCodes == Codes::kInt4 ? kInt4Zero : 0);
      SPECJAX_UNROLLED(i, kGroupUnit) {
        Floats values = load_values<kCodes>(codes, first + i, column);
        if constexpr (kCodes == Codes::kInt8 || kCodes == Codes::kInt4) values -= zeros;
        store(weights + (first + i) * kPanel + column, values * scales);
      }
    }
  }
}

// Writes a chunk as a panel of floats would hold it, without the scales of the outputs.
inline void decode_chunk(const Matrix& matrix, int64_t panel, int64_t chunk, float* weights) {
  switch (matrix.codes) {
    case Codes::kInt8:
      return decode_chunk_of<Codes::kInt8>(matrix, panel, chunk, weights);
    case Codes::kE4M3:
      return decode_chunk_of<Codes::kE4M3>(matrix, panel, chunk, weights);
    case Codes::kInt4:
      return decode_chunk_of<Codes::kInt4>(matrix, panel, chunk, weights);
    default:
      return decode_chunk_of<Codes::kE2M1>(matrix, panel, chunk, weights);
  }
}

// Four-bit codes times inputs in int8. Within a chunk the sums are integers, and so are exact.

// One row's inputs for one chunk.
struct RoundedInputs {
  int8_t values[kPanel];
  float scale;
  int32_t offset;  // minus the sum of the values, times the zero point if all groups share one
};

// Twice an E2M1 value is an integer from -12 to 12. With this added, it is unsigned.
constexpr int kE2M1Zero = 12;
constexpr uint8_t kE2M1Integers[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// `count` of the inputs exist, and the others are zero.
inline void round_inputs(const Matrix& matrix, const float* x, int64_t count, RoundedInputs& out) {
  const float largest = largest_magnitude(x, least(count, kPanel));
  const float gain = largest > 1e-30f ? 127 / largest : 0;
  Ints sums{};
  for (int i = 0; i < kPanel; i += kLanes) {
    const Ints rounded = gain > 0 ? round_to_ints(load_some(x + i, count - i) * gain) : Ints{};
    store(out.values + i, __builtin_convertvector(rounded, Bytes));
    sums += rounded;
  }
  int32_t sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  const bool is_e2m1 = matrix.codes == Codes::kE2M1;
  out.scale = largest / (is_e2m1 ? 2 * 127 : 127);
  out.offset = -sum * (is_e2m1 ? kE2M1Zero : matrix.groups.zeros ? 1 : kInt4Zero);
}

// Adds the products of one chunk to `sums`, which is [rows][kPanel].
template <Codes kCodes, bool kHasZeros>
SPECJAX_INLINE void multiply_rounded(const Groups& groups, int64_t panel, int64_t group,
                                     const uint8_t* chunk, const RoundedInputs* x, int64_t rows,
                                     float* sums) {
  constexpr int kLargest = kCodes == Codes::kE2M1 ? 2 * kE2M1Zero : 15;
  SPECJAX_UNROLLED(tile, kPanel / (kQuadVectors * kLanes)) {
    const int first = tile * kQuadVectors * kLanes;
    Words quads[kQuadVectors][8];
    Floats scales[kQuadVectors];
    Ints zeros[kQuadVectors];
    SPECJAX_UNROLLED(v, kQuadVectors) {
      const int column = first + v * kLanes;
      SPECJAX_UNROLLED(quad, 8) {
        const Words word = load<Words>(chunk + (quad / 2 * kPanel + column) * 4);
        quads[v][quad] = word >> quad % 2 * 4 & 0x0f0f0f0f;
        if (kCodes == Codes::kE2M1) quads[v][quad] = look_up_bytes(kE2M1Integers, quads[v][quad]);
      }
      scales[v] = load_scales(groups, (panel * groups.count + group) * kPanel + column);
      if (kHasZeros) zeros[v] = load_zeros<kCodes>(groups, panel, group, column);
    }
    for (int64_t r = 0; r < rows; ++r) {
      SPECJAX_UNROLLED(v, kQuadVectors) {
        const Ints offsets = kHasZeros ? zeros[v] * x[r].offset : Ints{} + x[r].offset;
        const Ints products = add_quad_products<kLargest>(offsets, quads[v], x[r].values);
        float* const sum = sums + r * kPanel + first + v * kLanes;
        store(sum, multiply_add(to_floats(products), scales[v] * x[r].scale, load(sum)));
      }
    }
  }
}
