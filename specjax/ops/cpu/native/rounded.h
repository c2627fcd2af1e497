// Four-bit codes times inputs in int8. Within a chunk the sums are integers, and so are exact,
// however the rows are tiled.

// One row's inputs for one chunk.
struct RoundedInputs {
  int8_t values[kPanel];
  float scale;
  // Minus the sum of the values: that of the first half of every quad, and that of the second.
  int16_t offsets[2];
};

// Twice an E2M1 value is an integer from -12 to 12. With this added, it is unsigned.
constexpr int kE2M1Zero = 12;
constexpr uint8_t kE2M1Integers[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// `count` of the inputs exist, and the others are zero.
inline void round_inputs(Codes codes, const float* x, int64_t count, RoundedInputs& out) {
  const float largest = largest_magnitude(x, least(count, kPanel));
  const float gain = largest > 1e-30f ? 127 / largest : 0;
  Ints sums{};
  for (int i = 0; i < kPanel; i += kLanes) {
    const Ints rounded = gain > 0 ? round_to_ints(load_some(x + i, count - i) * gain) : Ints{};
    store(out.values + i, __builtin_convertvector(rounded, Bytes));
    sums += rounded;
  }
  int32_t halves[2] = {};
  SPECJAX_UNROLLED(lane, kLanes) halves[lane / 2 % 2] -= sums[lane];
  out.scale = largest / (codes == Codes::kE2M1 ? 2 * 127 : 127);
  out.offsets[0] = halves[0];
  out.offsets[1] = halves[1];
}

// A chunk's scales and zero points, ready for the vector units. A zero point fills both halves of
// its word.
struct ChunkScales {
  float scales[kPanel];
  uint32_t zeros[kPanel];
};

template <Codes kCodes, int kVectors>
SPECJAX_INLINE void decode_scales(const Groups& groups, int64_t panel, int64_t group, int first,
                                  ChunkScales& out) {
  constexpr int kSharedZero = kCodes == Codes::kE2M1 ? kE2M1Zero : kInt4Zero;
  const int64_t index = (panel * groups.count + group) * kPanel;
  SPECJAX_UNROLLED(v, kVectors) {
    const int column = first + v * kLanes;
    const Ints zeros =
        groups.zeros ? load_zeros<kCodes>(groups, panel, group, column) : Ints{} + kSharedZero;
    store(out.scales + column, load_scales(groups, index + column));
    store(out.zeros + column, zeros | zeros << 16);
  }
}

// A stretch of one panel, and all rows of x.
struct RoundedProduct {
  const RoundedInputs* x;  // [chunk][row]
  int64_t rows;
  const uint8_t* codes;
  Groups groups;
  int64_t panel, chunks;
  const int32_t* chunk_groups;
  ChunkScales* scales;  // the tiles of the first rows write them, while memory is being read
  float* sums;          // [row][kPanel], which are added to
  const void* next;     // as in `Product`
};

template <Codes kCodes, int kRows, int kVectors>
__attribute__((noinline)) void multiply_rounded_tile(const RoundedProduct& shared, int64_t row,
                                                     int column, Prefetch& prefetch) {
  const RoundedProduct product = shared;  // a copy, which no store can alias
  float* const out = product.sums + row * kPanel + column;
  const RoundedInputs* x = product.x + row;
  const uint8_t* codes = product.codes + column * sizeof(uint32_t);
  ChunkScales* scales = product.scales;
  const char* ahead = prefetch.address;
  constexpr int kColumnTiles = kPanel / (kVectors * kLanes);
  const int64_t step = prefetch.step * kColumnTiles;
  for (int64_t chunk = 0; chunk < product.chunks; ++chunk, ++scales, x += product.rows) {
    if (row == 0) {
      decode_scales<kCodes, kVectors>(product.groups, product.panel, product.chunk_groups[chunk],
                                      column, *scales);
    }
    QuadSums sums[kRows][kVectors];
    SPECJAX_UNROLLED(r, kRows)
      SPECJAX_UNROLLED(v, kVectors) {
        const Words zeros = load<Words>(scales->zeros + column + v * kLanes);
        sums[r][v] = start_quad_sums(zeros, load<int32_t>(x[r].offsets));
      }

    SPECJAX_UNROLLED(quad, kPanel / 4) {
      if (quad % kColumnTiles == 0) {
        __builtin_prefetch(ahead, 0, 2);
        ahead += step;
        asm("" : "+r"(ahead));  // or GCC keeps each multiple of the step on the stack
      }
      Words weights[kVectors];
      SPECJAX_UNROLLED(v, kVectors) {
        const Words words =
            load<Words>(codes + (quad / 2 * kPanel + v * kLanes) * sizeof(uint32_t));
        weights[v] = words >> quad % 2 * 4 & 0x0f0f0f0f;
        if (kCodes == Codes::kE2M1) weights[v] = look_up_bytes(kE2M1Integers, weights[v]);
      }
      SPECJAX_UNROLLED(r, kRows) {
        const int32_t values = load<int32_t>(x[r].values + 4 * quad);
        SPECJAX_UNROLLED(v, kVectors) sums[r][v] = add_quad(sums[r][v], weights[v], values);
      }
    }
    codes += chunk_bytes(kCodes);

    SPECJAX_UNROLLED(r, kRows)
      SPECJAX_UNROLLED(v, kVectors) {
        const Floats scale = load(scales->scales + column + v * kLanes) * x[r].scale;
        float* const sum = out + r * kPanel + v * kLanes;
        store(sum, multiply_add(to_floats(finish_quad_sums(sums[r][v])), scale, load(sum)));
      }
  }
  prefetch.address = ahead;
}

template <Codes kCodes, int kRows, int kVectors>
SPECJAX_INLINE void multiply_rounded_rows(const RoundedProduct& product, int64_t row, int64_t rows,
                                          int column, Prefetch& prefetch) {
  if (rows == kRows)
    return multiply_rounded_tile<kCodes, kRows, kVectors>(product, row, column, prefetch);
  if constexpr (kRows > 1) {
    multiply_rounded_rows<kCodes, kRows - 1, kVectors>(product, row, rows, column, prefetch);
  }
}

template <Codes kCodes, int kMostRows, int kVectors>
SPECJAX_INLINE void multiply_rounded_tiles(const RoundedProduct& product) {
  const auto multiply_one = [&](int row, int count, int column, Prefetch& prefetch) {
    multiply_rounded_rows<kCodes, kMostRows, kVectors>(product, row, count, column, prefetch);
  };
  for_tiles<kMostRows, kVectors>(product.rows, product.next, multiply_one);
}

// One or two rows leave registers free, so their tiles are twice as wide where a panel allows it.
template <Codes kCodes>
SPECJAX_INLINE void multiply_rounded(const RoundedProduct& product) {
  if constexpr (2 * kQuadVectors * kLanes <= kPanel) {
    if (product.rows <= 2) return multiply_rounded_tiles<kCodes, 2, 2 * kQuadVectors>(product);
  }
  multiply_rounded_tiles<kCodes, kQuadRows, kQuadVectors>(product);
}
