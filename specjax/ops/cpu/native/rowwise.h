// Operations on one row at a time. Padding rows are neither read nor written.

template <typename Body>
void for_live_rows(const RowArgs& args, const Body& body) {
  const auto visit = [&](int64_t row) {
    if (args.live[row]) body(row, args.out + row * args.width);
  };
  int64_t live = 0;
  for (int64_t row = 0; row < args.rows; ++row) live += args.live[row];
  parallel_for(args.rows, visit, live > 16);
}

// Normalises each run of `size` values: a whole row, or one head of it.
inline void rms_norm(const RowArgs& args, const float* weight, int64_t size, float epsilon) {
  for_live_rows(args, [&](int64_t row, float* out) {
    for (int64_t start = 0; start < args.width; start += size) {
      const float* x = args.x + row * args.width + start;
      Floats squares{};
      for (int64_t i = 0; i < size; i += kLanes) {
        const Floats value = load_some(x + i, size - i);
        squares = multiply_add(value, value, squares);
      }
      const float gain = 1 / __builtin_sqrtf(sum_lanes(squares) / size + epsilon);
      for (int64_t i = 0; i < size; i += kLanes) {
        const int64_t left = size - i;
        store_some(out + start + i, load_some(x + i, left) * gain * load_some(weight + i, left),
                   left);
      }
    }
  });
}

inline void layer_norm(const RowArgs& args, const float* weight, const float* bias, float epsilon) {
  for_live_rows(args, [&](int64_t row, float* out) {
    const int64_t size = args.width;
    const float* x = args.x + row * size;
    Floats sums{}, squares{};
    for (int64_t i = 0; i < size; i += kLanes) sums += load_some(x + i, size - i);
    const float mean = sum_lanes(sums) / size;
    for (int64_t i = 0; i < size; i += kLanes) {
      const Floats value = load_some(x + i, size - i, mean) - mean;
      squares = multiply_add(value, value, squares);
    }
    const float gain = 1 / __builtin_sqrtf(sum_lanes(squares) / size + epsilon);
    for (int64_t i = 0; i < size; i += kLanes) {
      const int64_t left = size - i;
      const Floats unit = (load_some(x + i, left) - mean) * gain;
      store_some(out + i, unit * load_some(weight + i, left) + load_some(bias + i, left), left);
    }
  });
}

// A row of x is the gate followed by the values.
inline void swiglu(const RowArgs& args) {
  for_live_rows(args, [&](int64_t row, float* out) {
    const float* x = args.x + row * 2 * args.width;
    for (int64_t i = 0; i < args.width; i += kLanes) {
      const int64_t left = args.width - i;
      const Floats gate = load_some(x + i, left);
      const Floats decay = exp_of_negative(gate > 0 ? -gate : gate);
      const Floats silu = (gate > 0 ? gate : gate * decay) / (1 + decay);
      store_some(out + i, silu * load_some(x + args.width + i, left), left);
    }
  });
}

// Rotates the first 2 * pairs values of each head; value i is paired with value i + pairs.
inline void apply_rope(const RowArgs& args, const float* cos, const float* sin, int64_t head_dim,
                       int64_t pairs, int64_t x_width) {
  for_live_rows(args, [&](int64_t row, float* out) {
    const float* x = args.x + row * x_width;
    for (int64_t head = 0; head < args.width; head += head_dim) {
      for (int64_t i = 0; i < pairs; i += kLanes) {
        const int64_t left = pairs - i;
        const Floats c = load_some(cos + row * pairs + i, left);
        const Floats s = load_some(sin + row * pairs + i, left);
        const Floats a = load_some(x + head + i, left), b = load_some(x + head + pairs + i, left);
        store_some(out + head + i, a * c - b * s, left);
        store_some(out + head + pairs + i, b * c + a * s, left);
      }
      for (int64_t i = 2 * pairs; i < head_dim; i += kLanes) {
        store_some(out + head + i, load_some(x + head + i, head_dim - i), head_dim - i);
      }
    }
  });
}
