// The inner loop of every product: a few rows of x times a stretch of one panel.
//
// Each output is summed input by input, in one order whatever the number of rows. That is why a
// token's logits do not depend on what else is in the pass.

// What a panel of T is multiplied by.
template <typename T>
using Operand = std::conditional_t<std::is_same_v<T, int8_t>, int16_t, float>;

template <typename T>
struct Product {
  const Operand<T>* x;  // [chunk][row][kPanel], a chunk being kPanel inputs
  int64_t chunk_stride;
  const T* panel;
  int64_t chunks;
  float* sums;       // [row][kPanel]
  bool resume;       // add to `sums` instead of starting from zero
  const void* next;  // as many bytes as this stretch has are fetched from here meanwhile
};

// The fetch is spread evenly over all passes, so that memory is busy while the arithmetic runs.
struct Prefetch {
  const char* address;
  int64_t step;
};

template <typename T>
SPECJAX_INLINE Floats load_weights(const T* pair, int member, int vector) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const Words both = load<Words>(pair + vector * kLanes * 2);
    return (Floats)(member == 0 ? both << 16 : both & 0xffff0000);
  } else if constexpr (std::is_same_v<T, Float16>) {
    return load_halves(pair + member * kPanel + vector * kLanes);
  } else if constexpr (std::is_same_v<T, Byte>) {
    return load_bytes(pair + member * kPanel + vector * kLanes);
  } else {
    return load(pair + member * kPanel + vector * kLanes);
  }
}

#define SPECJAX_UNROLLED(index, count) \
  _Pragma("GCC unroll 16") for (int index = 0; index < count; ++index)

template <typename T, int kRows>
SPECJAX_INLINE void add_pair(Floats (&sums)[kRows][kTileVectors], const float* x, const T* pair) {
  SPECJAX_UNROLLED(member, 2) {
    Floats weights[kTileVectors];
    SPECJAX_UNROLLED(v, kTileVectors) weights[v] = load_weights(pair, member, v);
    SPECJAX_UNROLLED(r, kRows) {
      const Floats value = splat(x[r * kPanel + member]);
      SPECJAX_UNROLLED(v, kTileVectors) sums[r][v] = multiply_add(value, weights[v], sums[r][v]);
    }
  }
}

template <int kRows>
SPECJAX_INLINE void add_pair(Ints (&sums)[kRows][kTileVectors], const int16_t* x,
                             const int8_t* pair) {
  Ints weights[kTileVectors];
  SPECJAX_UNROLLED(v, kTileVectors) weights[v] = widen_pairs(pair + v * kLanes * 2);
  SPECJAX_UNROLLED(r, kRows) {
    const int32_t values = load<int32_t>(x + r * kPanel);
    SPECJAX_UNROLLED(v, kTileVectors)
      sums[r][v] = add_pair_products(sums[r][v], weights[v], values);
  }
}

template <typename T, int kRows>
__attribute__((noinline)) void multiply_tile(const Product<T>& product, int64_t row, int column,
                                             Prefetch& prefetch) {
  constexpr bool kInteger = std::is_same_v<T, int8_t>;
  float* const out = product.sums + row * kPanel + column;
  std::conditional_t<kInteger, Ints, Floats> sums[kRows][kTileVectors];
  SPECJAX_UNROLLED(r, kRows)
    SPECJAX_UNROLLED(v, kTileVectors) {
      if constexpr (kInteger) {
        sums[r][v] = Ints{};
      } else {
        sums[r][v] = product.resume ? load(out + r * kPanel + v * kLanes) : Floats{};
      }
    }

  const T* pair = product.panel + column * kGroup<T>;
  const char* ahead = prefetch.address;
  const int64_t step = prefetch.step;
  for (int64_t chunk = 0; chunk < product.chunks; ++chunk) {
    const Operand<T>* x = product.x + chunk * product.chunk_stride + row * kPanel;
#pragma GCC unroll 1
    for (int input = 0; input < kPanel; input += 2, pair += 2 * kPanel) {
      SPECJAX_UNROLLED(line, int{sizeof(T)}) {
        __builtin_prefetch(ahead, 0, 2);
        ahead += step;
      }
      add_pair(sums, x + input, pair);
    }
  }
  prefetch.address = ahead;

  SPECJAX_UNROLLED(r, kRows)
    SPECJAX_UNROLLED(v, kTileVectors) {
      float* const target = out + r * kPanel + v * kLanes;
      if constexpr (kInteger) {
        store(target, to_floats(sums[r][v]) + (product.resume ? load(target) : Floats{}));
      } else {
        store(target, sums[r][v]);
      }
    }
}

template <typename T, int kRows = kTileRows>
SPECJAX_INLINE void multiply_rows(const Product<T>& product, int64_t row, int64_t rows, int column,
                                  Prefetch& prefetch) {
  if (rows == kRows) return multiply_tile<T, kRows>(product, row, column, prefetch);
  if constexpr (kRows > 1) multiply_rows<T, kRows - 1>(product, row, rows, column, prefetch);
}

// Covers a panel and `rows` rows with tiles of about equal size.
template <int kMostRows, int kVectors, typename Body>
SPECJAX_INLINE void for_tiles(int rows, const void* next, const Body& body) {
  constexpr int kColumns = kVectors * kLanes;
  const int tiles = divide_up(rows, kMostRows), passes = tiles * (kPanel / kColumns);
  Prefetch prefetch{static_cast<const char*>(next), (64 + passes - 1) / passes};
  for (int tile = 0, row = 0; tile < tiles; ++tile) {
    const int count = (rows - row) / (tiles - tile);
    for (int column = 0; column < kPanel; column += kColumns) body(row, count, column, prefetch);
    row += count;
  }
}

template <typename T>
void multiply(const Product<T>& product, int rows) {
  const auto multiply_one = [&](int row, int count, int column, Prefetch& prefetch) {
    multiply_rows(product, row, count, column, prefetch);
  };
  for_tiles<kTileRows, kTileVectors>(rows, product.next, multiply_one);
}
