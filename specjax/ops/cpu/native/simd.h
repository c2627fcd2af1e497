// Vectors of the instruction set being compiled. All that differs between sets is in this file.
//
// Multiply-adds are explicit and the compiler may fuse nothing else (-ffp-contract=off), so a
// value is rounded the same way in every specialisation of a loop.

#define SPECJAX_INLINE inline __attribute__((always_inline))

// A tile of kTileRows x kTileVectors accumulators fits in the registers beside its operands.
#if SPECJAX_VECTOR_BITS == 512
constexpr int kTileRows = 12, kTileVectors = 2;
#elif SPECJAX_VECTOR_BITS == 128 && defined(__aarch64__)
constexpr int kTileRows = 5, kTileVectors = 4;
#else
constexpr int kTileRows = 5, kTileVectors = 2;
#endif
// The same for four-bit codes.
constexpr int kQuadRows = SPECJAX_VECTOR_BITS == 512 ? 12 : 4, kQuadVectors = 2;
constexpr int kLanes = SPECJAX_VECTOR_BITS / 32;

typedef float Floats __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Words __attribute__((vector_size(kLanes * 4)));
typedef int16_t Shorts __attribute__((vector_size(kLanes * 2)));
typedef int8_t Bytes __attribute__((vector_size(kLanes)));
typedef int16_t ShortPairs __attribute__((vector_size(kLanes * 4)));

template <typename Vector = Floats>
SPECJAX_INLINE Vector load(const void* source) {
  Vector value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

template <typename Vector>
SPECJAX_INLINE void store(void* target, Vector value) {
  __builtin_memcpy(target, &value, sizeof value);
}

// Up to `count` values; lanes past them hold `filler`.
SPECJAX_INLINE Floats load_some(const float* source, int64_t count, float filler = 0) {
  if (count >= kLanes) return load(source);
  Floats value;
  for (int lane = 0; lane < kLanes; ++lane) value[lane] = lane < count ? source[lane] : filler;
  return value;
}

SPECJAX_INLINE void store_some(float* target, Floats value, int64_t count) {
  if (count >= kLanes) return store(target, value);
  for (int lane = 0; lane < count; ++lane) target[lane] = value[lane];
}

SPECJAX_INLINE Floats splat(float value) { return value - Floats{}; }
SPECJAX_INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }
SPECJAX_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

SPECJAX_INLINE Ints lane_numbers() {
  Ints numbers;
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

SPECJAX_INLINE float sum_lanes(Floats value) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += value[lane];
  return sum;
}

SPECJAX_INLINE float max_lanes(Floats value) {
  float most = value[0];
  for (int lane = 1; lane < kLanes; ++lane) most = value[lane] > most ? value[lane] : most;
  return most;
}

// widen_pairs turns kLanes pairs of int8 into int16; add_pair_products multiplies each pair by
// the two int16 in `pair` and adds both products to its lane. quad_products multiplies each lane's
// four unsigned bytes by the four signed ones in `quad`, and adds neighbouring products.
#if SPECJAX_VECTOR_BITS == 512

SPECJAX_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm512_fmadd_ps(a, b, c);
}
SPECJAX_INLINE Floats load_halves(const void* source) {
  return _mm512_cvtph_ps(load<__m256i>(source));
}
SPECJAX_INLINE Ints load_bytes_as_ints(const void* source) {
  return (Ints)_mm512_cvtepi8_epi32(load<__m128i>(source));
}
SPECJAX_INLINE Shorts load_bytes_as_shorts(const void* source) {
  return (Shorts)_mm256_cvtepi8_epi16(load<__m128i>(source));
}
SPECJAX_INLINE Words look_up_bytes(const uint8_t (&table)[16], Words indices) {
  return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), (__m512i)indices);
}
SPECJAX_INLINE ShortPairs quad_products(Words weights, int32_t quad) {
  return (ShortPairs)_mm512_maddubs_epi16((__m512i)weights, _mm512_set1_epi32(quad));
}
SPECJAX_INLINE Ints sum_pairs(ShortPairs pairs) {
  return (Ints)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1));
}
SPECJAX_INLINE Ints widen_pairs(const int8_t* source) {
  return (Ints)_mm512_cvtepi8_epi16(load<__m256i>(source));
}
SPECJAX_INLINE Ints add_pair_products(Ints sum, Ints weights, int32_t pair) {
#ifdef SPECJAX_VNNI
  // GCC copies the accumulator around the intrinsic, and spills.
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(_mm512_set1_epi32(pair)));
  return sum;
#else
  return sum + (Ints)_mm512_madd_epi16((__m512i)weights, _mm512_set1_epi32(pair));
#endif
}

#elif SPECJAX_VECTOR_BITS == 256

SPECJAX_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}
SPECJAX_INLINE Floats load_halves(const void* source) {
  return _mm256_cvtph_ps(load<__m128i>(source));
}
SPECJAX_INLINE Ints load_bytes_as_ints(const void* source) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(source)));
}
SPECJAX_INLINE Shorts load_bytes_as_shorts(const void* source) {
  return (Shorts)_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(source)));
}
SPECJAX_INLINE Words look_up_bytes(const uint8_t (&table)[16], Words indices) {
  const __m256i twice = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return (Words)_mm256_shuffle_epi8(twice, (__m256i)indices);
}
SPECJAX_INLINE ShortPairs quad_products(Words weights, int32_t quad) {
  return (ShortPairs)_mm256_maddubs_epi16((__m256i)weights, _mm256_set1_epi32(quad));
}
SPECJAX_INLINE Ints sum_pairs(ShortPairs pairs) {
  return (Ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
}
SPECJAX_INLINE Ints widen_pairs(const int8_t* source) {
  return (Ints)_mm256_cvtepi8_epi16(load<__m128i>(source));
}
SPECJAX_INLINE Ints add_pair_products(Ints sum, Ints weights, int32_t pair) {
  return sum + (Ints)_mm256_madd_epi16((__m256i)weights, _mm256_set1_epi32(pair));
}

#elif defined(__aarch64__)

SPECJAX_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
SPECJAX_INLINE Floats load_halves(const void* source) {
  return vcvt_f32_f16(load<float16x4_t>(source));
}
// The first members of the pairs go to the low half, the second to the high half.
SPECJAX_INLINE Ints widen_pairs(const int8_t* source) {
  const int8x8_t pairs = vld1_s8(source);
  return (Ints)vmovl_s8(vtbl1_s8(pairs, int8x8_t{0, 2, 4, 6, 1, 3, 5, 7}));
}
SPECJAX_INLINE Ints add_pair_products(Ints sum, Ints weights, int32_t pair) {
  const int16x4_t x = vreinterpret_s16_s32(vdup_n_s32(pair));
  sum = vmlal_lane_s16(sum, vget_low_s16((int16x8_t)weights), x, 0);
  return vmlal_high_lane_s16(sum, (int16x8_t)weights, x, 1);
}

#else

typedef int8_t BytePairs __attribute__((vector_size(kLanes * 2)));
typedef uint16_t Halves __attribute__((vector_size(kLanes * 2)));

SPECJAX_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
SPECJAX_INLINE Floats load_halves(const void* source) {
  const Words bits = __builtin_convertvector(load<Halves>(source), Words);
  const Words size = bits & 0x7fff;
  const Words subnormal = (Words)(to_floats((Ints)size) * 0x1p-24f);
  const Words normal = (size << 13) + (112u << 23), special = (size << 13) | 0x7f800000;
  return (Floats)((size < 0x400 ? subnormal : size < 0x7c00 ? normal : special) | bits >> 15 << 31);
}
SPECJAX_INLINE Ints widen_pairs(const int8_t* source) {
  return (Ints) __builtin_convertvector(load<BytePairs>(source), ShortPairs);
}
SPECJAX_INLINE Ints add_pair_products(Ints sum, Ints weights, int32_t pair) {
  return sum + ((Ints)((Words)weights << 16) >> 16) * int16_t(pair) +
         (weights >> 16) * (pair >> 16);
}

#endif

#if SPECJAX_VECTOR_BITS == 128

SPECJAX_INLINE Ints load_bytes_as_ints(const void* source) {
  return __builtin_convertvector(load<Bytes>(source), Ints);
}
SPECJAX_INLINE Shorts load_bytes_as_shorts(const void* source) {
  return __builtin_convertvector(load<Bytes>(source), Shorts);
}
SPECJAX_INLINE Words look_up_bytes(const uint8_t (&table)[16], Words indices) {
  uint8_t bytes[sizeof indices];
  store(bytes, indices);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load<Words>(bytes);
}
// The weights must be below 128.
SPECJAX_INLINE ShortPairs quad_products(Words weights, int32_t quad) {
  const ShortPairs pairs = (ShortPairs)weights, x = (ShortPairs)(Ints{} + quad);
  return (pairs & 0xff) * (((x & 0xff) ^ 0x80) - 0x80) + (pairs >> 8) * (x >> 8);
}
SPECJAX_INLINE Ints sum_pairs(ShortPairs pairs) {
  return ((Ints)((Words)pairs << 16) >> 16) + ((Ints)pairs >> 16);
}

#endif

SPECJAX_INLINE Floats load_bytes(const void* source) {
  return to_floats(load_bytes_as_ints(source));
}

// QuadSums hold each lane's sum of 32 products, of a four-bit weight less its zero point and an
// int8. They start as the zero points times `offsets`, both pairs of int16, and take the unsigned
// weights four at a time.
#if defined(SPECJAX_VNNI) || defined(__ARM_FEATURE_DOTPROD)

typedef Ints QuadSums;

#ifdef SPECJAX_VNNI
SPECJAX_INLINE QuadSums start_quad_sums(Words zeros, int32_t offsets) {
  return (Ints)_mm512_madd_epi16((__m512i)zeros, _mm512_set1_epi32(offsets));
}
SPECJAX_INLINE QuadSums add_quad(QuadSums sums, Words weights, int32_t quad) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(_mm512_set1_epi32(quad)));
  return sums;
}
#else
SPECJAX_INLINE QuadSums start_quad_sums(Words zeros, int32_t offsets) {
  return (Ints)(zeros >> 16) * (int16_t(offsets) + (offsets >> 16));
}
SPECJAX_INLINE QuadSums add_quad(QuadSums sums, Words weights, int32_t quad) {
  return vdotq_s32(sums, (int8x16_t)weights, (int8x16_t)vdupq_n_s32(quad));
}
#endif
SPECJAX_INLINE Ints finish_quad_sums(QuadSums sums) { return sums; }

#else

// A lane's two halves are summed apart. They may wrap around on the way, but each total fits.
typedef uint16_t QuadSums __attribute__((vector_size(kLanes * 4)));

SPECJAX_INLINE QuadSums start_quad_sums(Words zeros, int32_t offsets) {
  return (QuadSums)zeros * (QuadSums)(Ints{} + offsets);
}
SPECJAX_INLINE QuadSums add_quad(QuadSums sums, Words weights, int32_t quad) {
  sums += (QuadSums)quad_products(weights, quad);
#ifdef __x86_64__
  asm("" : "+v"(sums));  // or GCC puts the additions off, and spills the products
#endif
  return sums;
}
SPECJAX_INLINE Ints finish_quad_sums(QuadSums sums) { return sum_pairs((ShortPairs)sums); }

#endif
