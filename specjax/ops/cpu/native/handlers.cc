// The kernels as XLA custom calls. ops/cpu/kernels.py fixes the order and types of the operands.
#include <memory>
#include <vector>

#include "kernels.h"
#include "operands.h"

namespace specjax {
namespace {

void embed(const Kernels& kernels, Call& call) {
  const Matrix matrix = Matrices(call, "matrix").only();
  const Array tokens = call.next();
  kernels.embed(matrix, tokens, tokens.size(), call.out);
}

// Takes the rows, and any weight of an RMSNorm. If there is one, the normalised rows go to `spare`.
RowArgs take_normalized(const Kernels& kernels, Call& call, float* spare) {
  const Array x = call.next(), live = call.next(), weight = call.next();
  RowArgs rows{x, live, spare, live.size(), x.dim(-1)};
  if (weight.size()) {
    kernels.rms_norm(rows, weight, weight.size(), call.real("epsilon"));
    rows.x = spare;
  }
  return rows;
}

// A fused step keeps what passes between its kernels in further results, which XLA allocates.

void norm_linear(const Kernels& kernels, Call& call) {
  const RowArgs rows = take_normalized(kernels, call, call.result(1));
  const Matrix matrix = Matrices(call, "matrix").only();
  const Array bias = call.next(), residual = call.next();
  kernels.linear({matrix, rows.x, bias, residual, rows.live, call.out, rows.rows});
}

void gated_mlp(const Kernels& kernels, Call& call) {
  const RowArgs rows = take_normalized(kernels, call, call.result(1));
  const Matrix gate_up = Matrices(call, "gate_up").only(), down = Matrices(call, "down").only();
  const Array gate_up_bias = call.next(), down_bias = call.next(), residual = call.next();
  const Array both = call.result(2), hidden = call.result(3);
  kernels.linear({gate_up, rows.x, gate_up_bias, nullptr, rows.live, both, rows.rows});
  kernels.swiglu({both, rows.live, hidden, rows.rows, down.inputs});
  kernels.linear({down, hidden, down_bias, residual, rows.live, call.out, rows.rows});
}

// An expert that no row chose is never read.
void linear_by_expert(const Kernels& kernels, Call& call) {
  const Matrices stack(call, "matrix");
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

// Every result is one layer's cache.
void compact_kv(const Kernels& kernels, Call& call) {
  std::vector<KVCache> caches;
  while (caches.size() < call.results()) caches.push_back(cache_of(call.next()));
  const Pages pages = take_pages(call);
  const Array path = call.next();
  kernels.compact_kv(caches.data(), caches.size(), pages, path, path.dim(1));
}

// Takes the positions, the mask and any sinks.
void attend_to(const Kernels& kernels, Call& call, const KVCache& cache,
               const AttentionMetadata& metadata, const Array& q, const Array& out) {
  const Array positions = call.next(), mask = call.next(), sinks = call.next();
  kernels.attend({cache, metadata, q, positions, mask, sinks, out, q.dim(-2), out.dim(-1),
                  call.integer("window"), call.real("scale"), call.real("cap")});
}

void attend(const Kernels& kernels, Call& call) {
  KVCache cache = cache_of(call.next());
  AttentionMetadata metadata = take_metadata(call);
  metadata.layout = {call.next(), metadata.queries};
  const Array q = call.next();
  cache.head_dim = q.dim(-1);
  attend_to(kernels, call, cache, metadata, q, call.out);
}

// Head norms, RoPE, the cache write and attention, for a rectangle of rows.
void attention(const Kernels& kernels, Call& call) {
  KVCache cache = cache_of(call.next());
  AttentionMetadata metadata = take_metadata(call);
  metadata.layout = {nullptr, metadata.queries};
  const Array projected = call.next(), cos = call.next(), sin = call.next();
  const Array q_norm = call.next(), k_norm = call.next();
  const Array out = call.result(1), q = call.result(2), k = call.result(3), v = call.result(4);
  const int64_t dim = cache.head_dim = q.dim(-1), rows = metadata.pages.batch * metadata.queries;

  const float* unread = projected;
  const auto take_heads = [&](const Array& heads, const float* norm, int64_t pairs) {
    RowArgs args{unread, metadata.live, heads, rows, heads.dim(-2) * dim};
    int64_t stride = projected.dim(-1);
    unread += args.width;
    if (norm) {
      kernels.apply_rope(args, nullptr, nullptr, dim, 0, stride);  // only copies
      args.x = heads;
      stride = args.width;
      kernels.rms_norm(args, norm, dim, call.real("epsilon"));
    }
    kernels.apply_rope(args, cos, sin, dim, pairs, stride);
  };
  take_heads(q, q_norm, cos.dim(-1));
  take_heads(k, k_norm, cos.dim(-1));
  take_heads(v, nullptr, 0);
  kernels.write(cache, metadata, k, v);
  attend_to(kernels, call, cache, metadata, q, out);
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

void draft(const Kernels& kernels, Call& call) {
  SamplerArgs args = take_sampler(call);
  const Array keys = call.next(), tokens = call.next();
  const TokenSubset subset{tokens, args.vocab};
  args.vocab = call.integer("vocab");
  kernels.draft(args, subset, keys, call.out.dim(3), call.out);
}

void sample(const Kernels& kernels, Call& call) {
  const SamplerArgs args = take_sampler(call);
  kernels.sample(args, call.next(), call.out);
}

// One binding serves every kernel, which keeps the build short.
XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame, void (*kernel)(const Kernels&, Call&)) {
  thread_local void (*current)(const Kernels&, Call&);
  static const auto* handler = ffi::Ffi::Bind()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attrs()
                                   .To([](ffi::RemainingArgs operands, ffi::RemainingRets results,
                                          ffi::Dictionary attributes) {
                                     Call call(operands, results, attributes);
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
SPECJAX_HANDLER(norm_linear)
SPECJAX_HANDLER(gated_mlp)
SPECJAX_HANDLER(linear_by_expert)
SPECJAX_HANDLER(rms_norm)
SPECJAX_HANDLER(layer_norm)
SPECJAX_HANDLER(swiglu)
SPECJAX_HANDLER(apply_rope)
SPECJAX_HANDLER(allocate)
SPECJAX_HANDLER(write)
SPECJAX_HANDLER(compact_kv)
SPECJAX_HANDLER(attend)
SPECJAX_HANDLER(attention)
SPECJAX_HANDLER(gated_delta_rule)
SPECJAX_HANDLER(update_state)
SPECJAX_HANDLER(score)
SPECJAX_HANDLER(pick)
SPECJAX_HANDLER(draft)
SPECJAX_HANDLER(sample)

}  // namespace specjax
