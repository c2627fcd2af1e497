// Stored number formats, and where a value lies in a panel.
//
// A panel holds kPanel columns of a matrix, input by input. bfloat16 and int8 panels keep the
// values of two successive inputs side by side, which is how the vector units want them.

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};
// int8 in a cache, where it is multiplied as a float.
struct Byte {
  int8_t value;
};

template <typename T>
constexpr int kGroup = std::is_same_v<T, BFloat16> || std::is_same_v<T, int8_t> ? 2 : 1;

template <typename T>
constexpr int64_t panel_index(uint64_t input, uint64_t column) {
  return (input / kGroup<T> * kPanel + column) * kGroup<T> + input % kGroup<T>;
}

SPECJAX_INLINE float decode(float value) { return value; }
SPECJAX_INLINE float decode(int8_t value) { return value; }
SPECJAX_INLINE float decode(BFloat16 value) {
  const uint32_t bits = uint32_t{value.bits} << 16;
  return load<float>(&bits);
}
SPECJAX_INLINE float decode(Float16 value) {
  const uint16_t lanes[kLanes] = {value.bits};
  return load_halves(lanes)[0];
}

// Rounds to nearest, ties to even.
template <typename T>
SPECJAX_INLINE T encode(float value) {
  const uint32_t bits = load<uint32_t>(&value), size = bits & 0x7fffffff;
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {uint16_t(size > 0x7f800000 ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
  } else if constexpr (std::is_same_v<T, Float16>) {
    const uint32_t sign = bits >> 31 << 15;
    if (size > 0x7f800000) return {0x7e00};
    if (size >= (127 + 16u) << 23) return {uint16_t(sign | 0x7c00)};
    if (size < (127 - 14u) << 23) {
      return {uint16_t(sign | uint32_t(__builtin_rintf(load<float>(&size) * 0x1p24f)))};
    }
    return {uint16_t(sign | (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13)};
  } else {
    return value;
  }
}

// Calls body(T{}) for the type that a floating-point format names.
template <typename Body>
void with_float_type(Format format, const Body& body) {
  if (format == Format::kBFloat16) return body(BFloat16{});
  if (format == Format::kFloat16) return body(Float16{});
  body(float{});
}

template <typename Body>
void with_cache_type(Format format, const Body& body) {
  if (format == Format::kInt8) return body(Byte{});
  with_float_type(format, body);
}

template <typename Body>
void with_type(Format format, const Body& body) {
  if (format == Format::kInt8) return body(int8_t{});
  with_float_type(format, body);
}
