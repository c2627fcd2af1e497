// Compiles every kernel for one instruction set. The including file defines SPECJAX_TABLE,
// SPECJAX_VECTOR_BITS and, unless the compiler's baseline will do, SPECJAX_TARGET.
//
// Shared headers come before the target is switched and the kernels are private to their file, so
// the linker can never hand one processor the code of another.
#include <type_traits>

#include "kernels.h"
#include "threads.h"

#if defined(__x86_64__)
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns about its own intrinsics
#endif
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define SPECJAX_PRAGMA_TEXT(...) _Pragma(#__VA_ARGS__)
#define SPECJAX_PRAGMA(...) SPECJAX_PRAGMA_TEXT(__VA_ARGS__)
#if defined(SPECJAX_TARGET) && defined(__clang__)
SPECJAX_PRAGMA(clang attribute push(__attribute__((target(SPECJAX_TARGET))), apply_to = function))
#elif defined(SPECJAX_TARGET)
SPECJAX_PRAGMA(GCC target(SPECJAX_TARGET))
#endif

namespace specjax {
namespace {

// clang-format off
#include "simd.h"
#include "numeric.h"
#include "formats.h"
#include "tile.h"
#include "coded.h"
#include "rounded.h"
#include "linear.h"
#include "quantizers.h"
#include "packing.h"
#include "rowwise.h"
#include "cache.h"
#include "attention.h"
#include "recurrent.h"
#include "scoring.h"
#include "sampling.h"
// clang-format on

}  // namespace

const Kernels SPECJAX_TABLE = {
    quantize,     pack,       embed, linear,     rms_norm, layer_norm,
    swiglu,       apply_rope, write, compact_kv, attend,   gated_delta_rule,
    update_state, score,      pick,  draft,      sample};

}  // namespace specjax

#if defined(SPECJAX_TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif
