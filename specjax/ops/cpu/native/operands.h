// Reads a custom call's operands, in the order in which ops/cpu/ passes them.
#pragma once

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace specjax {

namespace ffi = xla::ffi;

class Array {
 public:
  explicit Array(ffi::AnyBuffer buffer) : buffer_(buffer) {}

  // An empty operand stands for an absent one.
  template <typename T>
  operator T*() const {
    return size() ? static_cast<T*>(buffer_.untyped_data()) : nullptr;
  }
  int64_t size() const { return buffer_.element_count(); }
  int64_t bytes() const { return buffer_.size_bytes(); }
  int64_t dim(int axis) const {
    const auto dims = buffer_.dimensions();
    return dims[axis < 0 ? dims.size() + axis : axis];
  }
  Format format() const {
    switch (buffer_.element_type()) {
      case ffi::BF16:
        return Format::kBFloat16;
      case ffi::F16:
        return Format::kFloat16;
      case ffi::S8:
        return Format::kInt8;
      default:
        return Format::kFloat32;
    }
  }

 private:
  ffi::AnyBuffer buffer_;
};

// Hands out a call's operands in order.
class Call {
 public:
  Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes)
      : out(**results.get<ffi::AnyBuffer>(0)),
        operands_(operands),
        results_(results),
        attributes_(attributes) {}

  Array result(size_t number) const { return Array(**results_.get<ffi::AnyBuffer>(number)); }
  size_t results() const { return results_.size(); }
  Array next() { return Array(*operands_.get<ffi::AnyBuffer>(taken_++)); }
  int64_t integer(const char* name) const { return *attributes_.get<int64_t>(name); }
  auto integers(const char* name) const { return *attributes_.get<ffi::Span<const int64_t>>(name); }
  float real(const char* name) const { return *attributes_.get<float>(name); }

  const Array out;  // the first result

 private:
  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  ffi::Dictionary attributes_;
  size_t taken_ = 0;
};

// A matrix, or a stack of experts. The attribute `name` holds its `PanelMatrix.layout`.
class Matrices {
 public:
  Matrices(Call& call, const char* name)
      : panels_(call.next()),
        scales_(call.next()),
        group_scales_(call.next()),
        zeros_(call.next()) {
    enum { kOutputs, kInputs, kCodes, kGroupSize, kScaleFormat, kRoundsInputs };
    const auto layout = call.integers(name);
    first_ = {panels_.format(), panels_,         scales_,
              layout[kOutputs], layout[kInputs], static_cast<Codes>(layout[kCodes])};
    first_.rounds_inputs = layout[kRoundsInputs];
    if (group_scales_.size()) {
      first_.groups = {static_cast<Format>(layout[kScaleFormat]), group_scales_, zeros_,
                       layout[kGroupSize], group_scales_.dim(-2)};
    }
  }

  const Matrix& only() const { return first_; }
  int64_t experts() const { return panels_.dim(0); }

  Matrix expert(int64_t number) const {
    const auto part = [&](const Array& array) -> void* {
      return array.size() ? static_cast<char*>(array) + array.bytes() / experts() * number
                          : nullptr;
    };
    Matrix matrix = first_;
    matrix.panels = part(panels_);
    matrix.scales = static_cast<float*>(part(scales_));
    matrix.groups.scales = part(group_scales_);
    matrix.groups.zeros = static_cast<int8_t*>(part(zeros_));
    return matrix;
  }

 private:
  const Array panels_, scales_, group_scales_, zeros_;
  Matrix first_;
};

inline RowArgs take_rows(Call& call) {
  const Array x = call.next(), live = call.next();
  return {x, live, call.out, live.size(), call.out.size() / live.size()};
}

inline KVCache cache_of(const Array& cache) {
  return {cache.format(), cache, cache.dim(1), cache.dim(3) / kPanel * kPanel, cache.dim(2) == 1};
}

inline Pages take_pages(Call& call) {
  const Array table = call.next(), lengths = call.next();
  return {table, lengths, table.dim(0), table.dim(1)};
}

inline AttentionMetadata take_metadata(Call& call) {
  const Pages pages = take_pages(call);
  const Array live = call.next();
  return {pages, live, live.dim(1), call.integer("nodes")};
}

inline RecurrentArgs take_recurrent(Call& call) {
  const Array memories = call.next(), seats = call.next(), lengths = call.next();
  const Array queries = call.next(), keys = call.next(), values = call.next();
  const Array log_decays = call.next(), rates = call.next(), live = call.next();
  return {memories,    seats,         lengths,     queries,     keys,
          values,      log_decays,    rates,       live,        live.dim(0),
          live.dim(1), values.dim(2), keys.dim(2), keys.dim(3), values.dim(3)};
}

inline SamplerArgs take_sampler(Call& call) {
  const Array logits = call.next(), tokens = call.next(), parents = call.next();
  const Array counts = call.next(), history = call.next();
  const Array stop_ids = call.next(), bias_ids = call.next();
  SamplerArgs args{logits, tokens, parents, counts, history};
  args.stop_ids = stop_ids;
  args.bias_ids = bias_ids;
  for (auto* field :
       {&args.lengths, &args.prompt_lengths, &args.top_k, &args.min_length, &args.lasting_biases}) {
    *field = call.next();
  }
  for (auto* field : {&args.temperature, &args.top_p, &args.min_p, &args.repetition,
                      &args.frequency, &args.presence, &args.bias}) {
    *field = call.next();
  }
  args.batch = logits.dim(0);
  args.rows = logits.dim(1);
  args.vocab = logits.dim(2);
  args.nodes = tokens.dim(1);
  args.first = args.nodes - args.rows;
  args.history_width = history.dim(1);
  args.stop_width = stop_ids.dim(1);
  args.bias_width = bias_ids.dim(1);
  return args;
}

}  // namespace specjax
