// Arithmetic and loop helpers that the kernels share.

constexpr float kInfinity = __builtin_inff();

constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t padded(int64_t size) { return divide_up(size, kPanel) * kPanel; }

template <typename T>
T* scratch(Scratch use, int64_t count) {
  return static_cast<T*>(scratch_bytes(use, count * sizeof(T)));
}

// With `worthwhile` false the loop stays on this thread: sharing it would cost more than it saves.
template <typename Body>
void parallel_for(int64_t count, const Body& body, bool worthwhile = true) {
  if (!worthwhile) {
    for (int64_t index = 0; index < count; ++index) body(index);
    return;
  }
  struct Caller {
    static void call(const void* body, int64_t index) { (*static_cast<const Body*>(body))(index); }
  };
  run_tasks(count, Caller::call, &body);
}

// To the nearest integer, ties to even, for |x| < 2^22.
SPECJAX_INLINE Ints round_to_ints(Floats x) {
  return (Ints)((Words)(x + 0x1.8p23f) - (Words)splat(0x1.8p23f));
}

// e^x for x <= 0: exactly 0 below -87, and NaN for NaN.
SPECJAX_INLINE Floats exp_of_negative(Floats x) {
  const Ints twos = round_to_ints(x * 1.44269504f);
  // ln 2 is split in two so that the first product is exact.
  Floats rest = multiply_add(to_floats(twos), splat(-0.693359375f), x);
  rest = multiply_add(to_floats(twos), splat(2.12194440e-4f), rest);
  constexpr float kTaylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
  Floats series = splat(1 / 5040.f);
#pragma GCC unroll 7
  for (int term = 0; term < 7; ++term) series = multiply_add(series, rest, splat(kTaylor[term]));
  return x < -87.f ? Floats{} : series * (Floats)(((Words)twos + 127) << 23);
}

// ln x for positive normal x, as twos * ln 2 + 2 atanh((m - 1) / (m + 1)) with m near 1.
SPECJAX_INLINE Floats log_of_positive(Floats x) {
  const Ints twos = ((Ints)x - (Ints)splat(0.70710678f)) >> 23;
  const Floats mantissa = (Floats)((Words)x - ((Words)twos << 23));
  const Floats ratio = (mantissa - 1) / (mantissa + 1), square = ratio * ratio;
  constexpr float kTaylor[] = {2 / 7.f, 2 / 5.f, 2 / 3.f, 2};
  Floats series = splat(2 / 9.f);
#pragma GCC unroll 4
  for (int term = 0; term < 4; ++term) series = multiply_add(series, square, splat(kTaylor[term]));
  return multiply_add(to_floats(twos), splat(0.69314718f), series * ratio);
}

// The largest |x|, or NaN if any value is not finite.
inline float largest_magnitude(const float* x, int64_t count) {
  Ints largest{};
  for (int64_t i = 0; i < count; i += kLanes) {
    // Magnitudes order as their bits do, with infinity and NaN on top.
    const Ints bits = (Ints)load_some(x + i, count - i) & 0x7fffffff;
    largest = bits > largest ? bits : largest;
  }
  int32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits = most(bits, largest[lane]);
  return bits < 0x7f800000 ? load<float>(&bits) : __builtin_nanf("");
}
