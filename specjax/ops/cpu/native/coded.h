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
