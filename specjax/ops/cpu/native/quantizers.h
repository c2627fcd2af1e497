// Quantising rows of floats. ops/quantizers.py has the same algorithms for other back ends.

// Quantises a row to int8, in whole vectors, and returns its scale.
template <typename Source>
float quantize_row(const Source* row, int64_t inputs, int8_t* out) {
  float* const values = scratch<float>(Scratch::kTask, inputs);
  for (int64_t i = 0; i < inputs; ++i) values[i] = decode(row[i]);
  const float scale = largest_magnitude(values, inputs) / 127;
  for (int64_t i = 0; i < inputs; i += kLanes) {
    const Ints rounded =
        scale > 0 ? round_to_ints(load_some(values + i, inputs - i) / scale) : Ints{};
    store(out + i, __builtin_convertvector(rounded, Bytes));
  }
  return scale;
}

constexpr int kLargestInt4 = 15, kLargestE4M3 = 448, kLargestE4M3Code = 0x7e;

// The nearest E4M3 code, moved by `step`, and kept among the positive numbers.
SPECJAX_INLINE Ints e4m3_codes(Floats values, int step) {
  const Ints normal = (((Ints)values + (1 << 19)) >> 20) - (120 << 3);
  const Ints codes = (values < 0x1p-6f ? round_to_ints(values * 0x1p9f) : normal) + step;
  return codes < 1 ? 1 : codes > kLargestE4M3Code ? kLargestE4M3Code : codes;
}

SPECJAX_INLINE Floats e4m3_values(Ints codes) {
  return codes < 8 ? to_floats(codes) * 0x1p-9f : (Floats)((codes + (120 << 3)) << 20);
}

SPECJAX_INLINE Floats nearest_int4(Floats values) {
  const Floats positive = larger(values, Floats{});
  return to_floats(round_to_ints(positive < kLargestInt4 ? positive : kLargestInt4));
}

// Chooses the scales and zero points of kLanes groups, and replaces their weights by codes.
inline void quantize_groups(Floats (&weights)[kPanel], Ints& scale_codes, Floats& zeros) {
  Floats highest{}, lowest{};
  for (const Floats weight : weights) {
    highest = larger(weight, highest);
    lowest = weight < lowest ? weight : lowest;
  }
  Floats least_error = splat(kInfinity);
  for (int step = -1; step <= 1; ++step) {
    const Ints codes = e4m3_codes((highest - lowest) / kLargestInt4, step);
    const Floats scale = e4m3_values(codes), gain = 1 / scale;
    const Floats zero = nearest_int4((kLargestInt4 - (highest + lowest) / scale) / 2);
    Floats error{};
    for (const Floats weight : weights) {
      const Floats miss = (nearest_int4(weight * gain + zero) - zero) * scale - weight;
      error += miss * miss;
    }
    const auto is_better = error < least_error;
    scale_codes = is_better ? codes : scale_codes;
    zeros = is_better ? zero : zeros;
    least_error = is_better ? error : least_error;
  }
  const Floats gain = 1 / e4m3_values(scale_codes);
  for (Floats& weight : weights) weight = nearest_int4(weight * gain + zeros);
}

// In groups of kPanel. Returns the row's scale. `codes` has room for whole vectors of groups.
template <typename Source>
float quantize_row_to_int4(const Source* row, int64_t inputs, int8_t* codes, int8_t* scales,
                           int8_t* zeros) {
  const int64_t groups = divide_up(inputs, kPanel),
                size = divide_up(groups, kLanes) * kLanes * kPanel;
  float* const values = scratch<float>(Scratch::kTask, size);
  for (int64_t i = 0; i < inputs; ++i) values[i] = decode(row[i]);
  const float row_scale = largest_magnitude(values, inputs) / (kLargestInt4 * kLargestE4M3 / 2);
  for (int64_t i = row_scale > 0 ? inputs : 0; i < size; ++i) values[i] = 0;

  for (int64_t first = 0; first < groups; first += kLanes) {
    Floats weights[kPanel], own_zeros{};
    Ints own_scales{};
    for (int i = 0; i < kPanel; ++i) {
      SPECJAX_UNROLLED(lane, kLanes) weights[i][lane] = values[(first + lane) * kPanel + i];
      if (row_scale > 0) weights[i] /= row_scale;
    }
    quantize_groups(weights, own_scales, own_zeros);
    for (int i = 0; i < kPanel; ++i) {
      const Bytes bytes = __builtin_convertvector(round_to_ints(weights[i]), Bytes);
      SPECJAX_UNROLLED(lane, kLanes) codes[(first + lane) * kPanel + i] = bytes[lane];
    }
    for (int lane = 0; lane < least(kLanes, groups - first); ++lane) {
      scales[first + lane] = own_scales[lane];
      zeros[first + lane] = own_zeros[lane];
    }
  }
  return row_scale;
}

inline void quantize(const QuantizeArgs& args) {
  const int64_t inputs = args.inputs, groups = divide_up(inputs, kPanel);
  with_float_type(args.format, [&](auto type) {
    parallel_for(args.outputs, [&](int64_t output) {
      int8_t* const codes = scratch<int8_t>(Scratch::kCounts, (groups + kLanes) * kPanel);
      const auto* row = static_cast<const decltype(type)*>(args.source) + output * inputs;
      if (args.zeros) {
        args.row_scales[output] = quantize_row_to_int4(
            row, inputs, codes, args.group_scales + output * groups, args.zeros + output * groups);
      } else {
        args.row_scales[output] = quantize_row(row, inputs, codes);
      }
      __builtin_memcpy(args.codes + output * inputs, codes, inputs);
    });
  });
}
