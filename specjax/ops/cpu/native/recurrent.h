// The gated delta rule, one row after another, so that a node's result equals that of plain
// decoding bit for bit. A memory's columns are independent, and are taken kPanel at a time.

// kPanel columns of one head's memory, copied to scratch memory that stays in the L1 cache.
class Slab {
 public:
  Slab(const RecurrentArgs& args, int64_t sequence, int64_t head, int64_t column)
      : args_(args),
        sequence_(sequence),
        head_(head),
        column_(column),
        width_(args.value_dim - column),
        stored_(args.memories +
                (args.seats[sequence] * args.heads + head) * args.key_dim * args.value_dim +
                column),
        held_(scratch<float>(Scratch::kTask, args.key_dim * kPanel)) {}

  // Loads the memory as the prefix left it.
  void start() {
    const int64_t width = args_.lengths[sequence_] > 0 ? width_ : 0;
    for (int64_t i = 0; i < args_.key_dim; ++i) {
      SPECJAX_UNROLLED(v, kVectors) {
        store(at(i, v), load_some(stored_ + i * args_.value_dim + v * kLanes, width - v * kLanes));
      }
    }
  }

  void save() const {
    for (int64_t i = 0; i < args_.key_dim; ++i) {
      SPECJAX_UNROLLED(v, kVectors) {
        store_some(stored_ + i * args_.value_dim + v * kLanes, load(at(i, v)), width_ - v * kLanes);
      }
    }
  }

  // Decays the memory, and adds one row's update.
  void apply(int64_t row) {
    const int64_t place = place_of(row);
    const float* key = args_.keys + key_offset(row);
    const float* values = args_.values + place * args_.value_dim + column_;
    const Floats decay = exp_of_negative(splat(args_.log_decays[place]));
    Floats update[kVectors] = {};
    recall(key, update);
    SPECJAX_UNROLLED(v, kVectors) {
      const Floats value = load_some(values + v * kLanes, width_ - v * kLanes);
      update[v] = multiply_add(update[v], -decay, value) * args_.rates[place];
    }
    for (int64_t i = 0; i < args_.key_dim; ++i) {
      SPECJAX_UNROLLED(v, kVectors) {
        store(at(i, v), multiply_add(splat(key[i]), update[v], load(at(i, v)) * decay));
      }
    }
  }

  // Reads the memory with one row's query.
  void answer(int64_t row, float* out) const {
    Floats sums[kVectors] = {};
    recall(args_.queries + key_offset(row), sums);
    out +=
        ((args_.layout.output(sequence_) + row) * args_.heads + head_) * args_.value_dim + column_;
    SPECJAX_UNROLLED(v, kVectors) store_some(out + v * kLanes, sums[v], width_ - v * kLanes);
  }

 private:
  static constexpr int kVectors = kPanel / kLanes;

  float* at(int64_t i, int v) const { return held_ + i * kPanel + v * kLanes; }
  int64_t place_of(int64_t row) const {
    return (args_.layout.input(sequence_) + row) * args_.heads + head_;
  }
  int64_t key_offset(int64_t row) const {
    return place_of(row) / (args_.heads / args_.key_heads) * args_.key_dim;
  }
  SPECJAX_INLINE void recall(const float* probe, Floats* sums) const {
    for (int64_t i = 0; i < args_.key_dim; ++i) {
      SPECJAX_UNROLLED(v, kVectors)
        sums[v] = multiply_add(splat(probe[i]), load(at(i, v)), sums[v]);
    }
  }

  const RecurrentArgs& args_;
  const int64_t sequence_, head_, column_, width_;
  float *const stored_, *const held_;
};

// Calls body(slab, first row) for each slab of each sequence that has a live row.
template <typename Body>
void for_slabs(const RecurrentArgs& args, const Body& body) {
  parallel_for(args.batch * args.heads, [&](int64_t task) {
    const int64_t sequence = task / args.heads;
    if (!args.live[sequence * args.rows]) return;
    for (int64_t column = 0; column < args.value_dim; column += kPanel) {
      Slab slab(args, sequence, task % args.heads, column);
      slab.start();
      body(slab, sequence * args.rows);
    }
  });
}

inline void gated_delta_rule(const RecurrentArgs& args, const bool* mask, float* out) {
  for_slabs(args, [&](Slab& slab, int64_t first) {
    for (int64_t row = 0; row < args.rows && args.live[first + row]; ++row) {
      const bool* ancestors = mask + (first + row) * args.rows;
      if (row > 0 && !ancestors[row - 1]) {  // a new branch: replay its ancestors
        slab.start();
        for (int64_t earlier = 0; earlier < row; ++earlier) {
          if (ancestors[earlier]) slab.apply(earlier);
        }
      }
      slab.apply(row);
      slab.answer(row, out);
    }
  });
}

inline void update_state(const RecurrentArgs& args) {
  for_slabs(args, [&](Slab& slab, int64_t first) {
    for (int64_t row = 0; row < args.rows; ++row) {
      if (args.live[first + row]) slab.apply(row);
    }
    slab.save();
  });
}
