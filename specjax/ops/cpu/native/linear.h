// x times a packed matrix, for the live rows of x. Padding rows are neither read nor written.

// A panel is multiplied one stretch of inputs at a time. With this many chunks of kPanel inputs, a
// stretch stays in L1, and its int8 x int16 sums fit in 32 bits.
constexpr int64_t kStretchChunks = 8;
// Rows are taken in blocks whose operands stay in L2.
constexpr int64_t kBlockBytes = 512 << 10, kMinBlockRows = 32, kMaxBlockRows = 128;
constexpr int64_t kPrefetchBytes = 4 << 10;

// Lays one row out as [chunk][kPanel] and returns the factor that undoes its quantisation.
template <typename X>
float stage_row(const float* x, int64_t inputs, X* staged, int64_t chunk_stride) {
  constexpr bool kInteger = std::is_same_v<X, int16_t>;
  const float largest = kInteger ? largest_magnitude(x, inputs) : 0;
  const float gain = largest > 1e-30f ? 32767 / largest : 0;
  for (int64_t i = 0; i < padded(inputs); i += kLanes) {
    const Floats values = load_some(x + i, inputs - i);
    X* const target = staged + i / kPanel * chunk_stride + i % kPanel;
    if constexpr (kInteger) {
      store(target, __builtin_convertvector(round_to_ints(values * gain), Shorts));
    } else {
      store(target, values);
    }
  }
  return largest / 32767;
}

// Writes one row's outputs of the panel that starts at `first`, with scales, bias and residual.
inline void finish_row(const LinearArgs& args, const float* sums, float scale, int64_t row,
                       int64_t first) {
  const int64_t outputs = args.matrix.outputs;
  for (int64_t column = first; column < least(first + kPanel, outputs); column += kLanes) {
    const int64_t left = outputs - column, index = row * outputs + column;
    Floats value = load(sums + column - first);
    if (args.matrix.scales) value *= load_some(args.matrix.scales + column, left) * scale;
    if (args.bias) value += load_some(args.bias + column, left);
    if (args.residual) value += load_some(args.residual + index, left);
    store_some(args.out + index, value, left);
  }
}

template <typename T>
void linear_block(const LinearArgs& args, const int64_t* rows, int64_t count) {
  const int64_t inputs = args.matrix.inputs, chunks = divide_up(inputs, kPanel);
  const int64_t chunk_stride = (count | 1) * kPanel;  // odd, to spread over the cache's sets
  auto* const staged = scratch<Operand<T>>(Scratch::kShared, chunks * chunk_stride);
  float scales[kMaxBlockRows];
  const auto stage = [&](int64_t r) {
    scales[r] = stage_row(args.x + rows[r] * inputs, inputs, staged + r * kPanel, chunk_stride);
  };
  parallel_for(count, stage, count > 16);

  // With several passes over a stretch, the fetch must stay a whole stretch ahead.
  const bool one_pass = count <= kTileRows && kTileVectors * kLanes == kPanel;
  const int64_t lead =
      kPrefetchBytes / sizeof(T) + (one_pass ? 0 : kStretchChunks * kPanel * kPanel);
  parallel_for(divide_up(args.matrix.outputs, kPanel), [&](int64_t panel) {
    alignas(64) float sums[kMaxBlockRows * kPanel];
    for (int64_t chunk = 0; chunk < chunks; chunk += kStretchChunks) {
      const T* stretch =
          static_cast<const T*>(args.matrix.panels) + (panel * chunks + chunk) * kPanel * kPanel;
      multiply<T>({staged + chunk * chunk_stride, chunk_stride, stretch,
                   least(kStretchChunks, chunks - chunk), sums, chunk > 0, stretch + lead},
                  count);
    }
    for (int64_t r = 0; r < count; ++r) {
      finish_row(args, sums + r * kPanel, scales[r], rows[r], panel * kPanel);
    }
  });
}

// Fetches the codes that lie some way ahead of a chunk's.
SPECJAX_INLINE void prefetch_codes(const uint8_t* chunk, int64_t bytes) {
  for (int64_t line = 0; line < bytes; line += 64) {
    __builtin_prefetch(chunk + kPrefetchBytes + line, 0, 2);
  }
}

// Decodes one chunk at a time, which stays in L1, and multiplies it as a matrix of floats.
inline void decoded_block(const LinearArgs& args, const int64_t* rows, int64_t count) {
  const Matrix& matrix = args.matrix;
  const int64_t chunks = divide_up(matrix.inputs, kPanel), chunk_stride = (count | 1) * kPanel;
  float* const staged = scratch<float>(Scratch::kShared, chunks * chunk_stride);
  const auto stage = [&](int64_t r) {
    stage_row(args.x + rows[r] * matrix.inputs, matrix.inputs, staged + r * kPanel, chunk_stride);
  };
  parallel_for(count, stage, count > 16);

  parallel_for(divide_up(matrix.outputs, kPanel), [&](int64_t panel) {
    alignas(64) float sums[kMaxBlockRows * kPanel], weights[kPanel * kPanel];
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      prefetch_codes(chunk_of(matrix, panel, chunk), chunk_bytes(matrix.codes));
      decode_chunk(matrix, panel, chunk, weights);
      multiply<float>(
          {staged + chunk * chunk_stride, chunk_stride, weights, 1, sums, chunk > 0, weights},
          count);
    }
    for (int64_t r = 0; r < count; ++r) {
      finish_row(args, sums + r * kPanel, 1, rows[r], panel * kPanel);
    }
  });
}

// Four-bit codes, in groups of whole chunks, times inputs in int8 with a scale for each chunk.
template <Codes kCodes>
void rounded_block(const LinearArgs& args, const int64_t* rows, int64_t count) {
  const Matrix& matrix = args.matrix;
  const int64_t chunks = divide_up(matrix.inputs, kPanel);
  RoundedInputs* const staged = scratch<RoundedInputs>(Scratch::kShared, chunks * count);
  const auto stage = [&](int64_t r) {
    const float* const x = args.x + rows[r] * matrix.inputs;
    for (int64_t i = 0; i < matrix.inputs; i += kPanel) {
      round_inputs(kCodes, x + i, matrix.inputs - i, staged[i / kPanel * count + r]);
    }
  };
  parallel_for(count, stage, count > 2);
  int32_t* const chunk_groups = scratch<int32_t>(Scratch::kCounts, chunks);
  const int32_t group_chunks = matrix.groups.size / kPanel;
  for (int32_t chunk = 0; chunk < chunks; ++chunk) {
    chunk_groups[chunk] = group_chunks ? chunk / group_chunks : 0;
  }

  parallel_for(divide_up(matrix.outputs, kPanel), [&](int64_t panel) {
    alignas(64) float sums[kMaxBlockRows * kPanel];
    __builtin_memset(sums, 0, count * kPanel * sizeof(float));
    alignas(64) ChunkScales scales[kStretchChunks];
    for (int64_t first = 0; first < chunks; first += kStretchChunks) {
      const uint8_t* const codes = chunk_of(matrix, panel, first);
      multiply_rounded<kCodes>({staged + first * count, count, codes, matrix.groups, panel,
                                least(kStretchChunks, chunks - first), chunk_groups + first, scales,
                                sums, codes + kPrefetchBytes});
    }
    for (int64_t r = 0; r < count; ++r) {
      finish_row(args, sums + r * kPanel, 1, rows[r], panel * kPanel);
    }
  });
}

// Calls `multiply_block` for blocks of the live rows, whose inputs take `input_bytes` each.
inline void linear_by_blocks(const LinearArgs& args, int64_t input_bytes,
                             void (*multiply_block)(const LinearArgs&, const int64_t*, int64_t)) {
  int64_t live = 0;
  for (int64_t row = 0; row < args.rows; ++row) live += args.live[row];
  const int64_t fitting = kBlockBytes / (args.matrix.inputs * input_bytes);
  const int64_t blocks = divide_up(live, least(most(fitting, kMinBlockRows), kMaxBlockRows));

  const int64_t block_rows = divide_up(live, most(blocks, 1));

  int64_t block[kMaxBlockRows], count = 0;
  for (int64_t row = 0; row < args.rows; ++row) {
    if (!args.live[row]) continue;
    block[count++] = row;
    if (--live == 0 || count == block_rows) {
      multiply_block(args, block, count);
      count = 0;
    }
  }
}

inline void linear(const LinearArgs& args) {
  const Matrix& matrix = args.matrix;
  if (matrix.codes == Codes::kNone) {
    with_type(matrix.format, [&](auto type) {
      using T = decltype(type);
      linear_by_blocks(args, sizeof(Operand<T>), linear_block<T>);
    });
  } else if (!matrix.rounds_inputs) {
    linear_by_blocks(args, sizeof(float), decoded_block);
  } else if (matrix.codes == Codes::kE2M1) {
    linear_by_blocks(args, 1, rounded_block<Codes::kE2M1>);
  } else {
    linear_by_blocks(args, 1, rounded_block<Codes::kInt4>);
  }
}
