// The kernels as XLA custom calls. ops/cpu/kernels.py fixes the order and types of the operands.
#include <memory>

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace specjax {
namespace {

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
  Call(ffi::RemainingArgs operands, ffi::AnyBuffer result, ffi::Dictionary attributes)
      : out(result), operands_(operands), attributes_(attributes) {}

  Array next() { return Array(*operands_.get<ffi::AnyBuffer>(taken_++)); }
  int64_t integer(const char* name) const { return *attributes_.get<int64_t>(name); }
  float real(const char* name) const { return *attributes_.get<float>(name); }

  const Array out;

 private:
  ffi::RemainingArgs operands_;
  ffi::Dictionary attributes_;
  size_t taken_ = 0;
};

// A matrix, or a stack of experts.
class Matrices {
 public:
  explicit Matrices(Call& call)
      : panels_(call.next()),
        scales_(call.next()),
        group_scales_(call.next()),
        zeros_(call.next()),
        first_{panels_.format(), panels_, scales_, call.integer("outputs"),
               call.integer("inputs")} {
    first_.codes = static_cast<Codes>(call.integer("codes"));
    first_.rounds_inputs = call.integer("rounds_inputs");
    if (group_scales_.size()) {
      first_.groups = {static_cast<Format>(call.integer("scale_format")), group_scales_, zeros_,
                       call.integer("group_size"), group_scales_.dim(-2)};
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

RowArgs take_rows(Call& call) {
  const Array x = call.next(), live = call.next();
  return {x, live, call.out, live.size(), call.out.size() / live.size()};
}

KVCache cache_of(const Array& cache) {
  return {cache.format(), cache, cache.dim(1), cache.dim(3) / kPanel * kPanel, cache.dim(2) == 1};
}

Pages take_pages(Call& call) {
  const Array table = call.next(), lengths = call.next();
  return {table, lengths, table.dim(0), table.dim(1)};
}

AttentionMetadata take_metadata(Call& call) {
  const Pages pages = take_pages(call);
  const Array live = call.next();
  return {pages, live, live.dim(1), call.integer("nodes")};
}

RecurrentArgs take_recurrent(Call& call) {
  const Array memories = call.next(), seats = call.next(), lengths = call.next();
  const Array queries = call.next(), keys = call.next(), values = call.next();
  const Array log_decays = call.next(), rates = call.next(), live = call.next();
  return {memories,    seats,         lengths,     queries,     keys,
          values,      log_decays,    rates,       live,        live.dim(0),
          live.dim(1), values.dim(2), keys.dim(2), keys.dim(3), values.dim(3)};
}

SamplerArgs take_sampler(Call& call) {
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

void embed(const Kernels& kernels, Call& call) {
  const Matrix matrix = Matrices(call).only();
  const Array tokens = call.next();
  kernels.embed(matrix, tokens, tokens.size(), call.out);
}

void linear(const Kernels& kernels, Call& call) {
  const Matrix matrix = Matrices(call).only();
  const Array x = call.next(), live = call.next(), bias = call.next(), residual = call.next();
  kernels.linear({matrix, x, bias, residual, live, call.out, live.size()});
}

// An expert that no row chose is never read.
void linear_by_expert(const Kernels& kernels, Call& call) {
  const Matrices stack(call);
  const Array x = call.next(), choices = call.next();
  const int64_t rows = choices.size();
  const auto live = std::make_unique<bool[]>(rows);
  const int32_t* const chosen = choices;
  for (int64_t expert = 0; expert < stack.experts(); ++expert) {
    for (int64_t row = 0; row < rows; ++row) live[row] = chosen[row] == expert;
    kernels.linear({stack.expert(expert), x, nullptr, nullptr, live.get(), call.out, rows});
  }
}

void rms_norm(const Kernels& kernels, Call& call) {
  const RowArgs rows = take_rows(call);
  const Array weight = call.next();
  kernels.rms_norm(rows, weight, weight.size(), call.real("epsilon"));
}

void layer_norm(const Kernels& kernels, Call& call) {
  const RowArgs rows = take_rows(call);
  const Array weight = call.next(), bias = call.next();
  kernels.layer_norm(rows, weight, bias, call.real("epsilon"));
}

void swiglu(const Kernels& kernels, Call& call) { kernels.swiglu(take_rows(call)); }

void apply_rope(const Kernels& kernels, Call& call) {
  RowArgs rows = take_rows(call);
  const Array cos = call.next(), sin = call.next();
  const int64_t dim = call.out.dim(-1);
  rows.x += call.integer("first") * dim;
  kernels.apply_rope(rows, cos, sin, dim, cos.dim(-1), call.integer("heads") * dim);
}

// Returns uninitialised memory, so that the operating system commits it only as it is used.
void allocate(const Kernels&, Call&) {}

void write(const Kernels& kernels, Call& call) {
  KVCache cache = cache_of(call.next());
  AttentionMetadata metadata = take_metadata(call);
  const Array keys = call.next(), values = call.next();
  metadata.layout = {call.next(), metadata.queries};
  cache.head_dim = keys.dim(-1);
  kernels.write(cache, metadata, keys, values);
}

void compact_kv(const Kernels& kernels, Call& call) {
  const KVCache cache = cache_of(call.next());
  const Pages pages = take_pages(call);
  const Array path = call.next();
  kernels.compact_kv(cache, pages, path, path.dim(1));
}

void attend(const Kernels& kernels, Call& call) {
  KVCache cache = cache_of(call.next());
  AttentionMetadata metadata = take_metadata(call);
  const Array q = call.next(), positions = call.next(), mask = call.next(), sinks = call.next();
  metadata.layout = {call.next(), metadata.queries};
  cache.head_dim = q.dim(-1);
  kernels.attend({cache, metadata, q, positions, mask, sinks, call.out, q.dim(-2), call.out.dim(-1),
                  call.integer("window"), call.real("scale"), call.real("cap")});
}

void gated_delta_rule(const Kernels& kernels, Call& call) {
  RecurrentArgs args = take_recurrent(call);
  const Array mask = call.next();
  args.layout = {call.next(), args.rows};
  kernels.gated_delta_rule(args, mask, call.out);
}

void update_state(const Kernels& kernels, Call& call) {
  RecurrentArgs args = take_recurrent(call);
  call.next();  // the pass's outputs, which only order this call after it
  args.layout = {call.next(), args.rows};
  kernels.update_state(args);
}

void score(const Kernels& kernels, Call& call) { kernels.score(take_sampler(call), call.out); }

void pick(const Kernels& kernels, Call& call) {
  const Array scores = call.next(), live = call.next();
  const Array temperature = call.next(), keys = call.next();
  kernels.pick({scores, live, temperature, keys, call.out, scores.dim(0), scores.dim(1),
                scores.dim(2), call.out.dim(3)});
}

void sample(const Kernels& kernels, Call& call) {
  const SamplerArgs args = take_sampler(call);
  kernels.sample(args, call.next(), call.out);
}

// One binding serves every kernel, which keeps the build short.
XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame, void (*kernel)(const Kernels&, Call&)) {
  thread_local void (*current)(const Kernels&, Call&);
  static const auto* handler =
      ffi::Ffi::Bind()
          .RemainingArgs()
          .Ret<ffi::AnyBuffer>()
          .Attrs()
          .To([](ffi::RemainingArgs operands, ffi::Result<ffi::AnyBuffer> result,
                 ffi::Dictionary attributes) {
            Call call(operands, *result, attributes);
            current(active_kernels(), call);
            return ffi::Error::Success();
          })
          .release();
  current = kernel;
  return handler->Call(frame);
}

}  // namespace

#define SPECJAX_HANDLER(name)                                                      \
  extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* specjax_##name( \
      XLA_FFI_CallFrame* frame) {                                                  \
    return handle(frame, name);                                                    \
  }

SPECJAX_HANDLER(embed)
SPECJAX_HANDLER(linear)
SPECJAX_HANDLER(linear_by_expert)
SPECJAX_HANDLER(rms_norm)
SPECJAX_HANDLER(layer_norm)
SPECJAX_HANDLER(swiglu)
SPECJAX_HANDLER(apply_rope)
SPECJAX_HANDLER(allocate)
SPECJAX_HANDLER(write)
SPECJAX_HANDLER(compact_kv)
SPECJAX_HANDLER(attend)
SPECJAX_HANDLER(gated_delta_rule)
SPECJAX_HANDLER(update_state)
SPECJAX_HANDLER(score)
SPECJAX_HANDLER(pick)
SPECJAX_HANDLER(sample)

}  // namespace specjax
