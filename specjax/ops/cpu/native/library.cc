// What Python calls directly: choosing an instruction set and threads, and packing weights.
#include <cstring>

#include "kernels.h"
#include "threads.h"

namespace specjax {
namespace {

const Kernels* active = &kPortable;

// Null if this processor cannot run them.
const Kernels* kernels_named(const char* name) {
  const auto is = [&](const char* candidate) { return std::strcmp(name, candidate) == 0; };
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  if (is("avx512-vnni") && avx512 && __builtin_cpu_supports("avx512vnni")) return &kAvx512Vnni;
  if (is("avx512") && avx512) return &kAvx512;
  if (is("avx2") && avx2) return &kAvx2;
#endif
  return is("portable") ? &kPortable : nullptr;
}

}  // namespace

const Kernels& active_kernels() { return *active; }

#pragma GCC visibility push(default)
extern "C" {

// Equals INTERFACE_VERSION in library.py; both rise when a signature or a layout changes.
int specjax_interface_version() { return 9; }

int specjax_supports(const char* name) { return kernels_named(name) != nullptr; }

void specjax_select(const char* name) {
  if (const Kernels* kernels = kernels_named(name)) active = kernels;
}

void specjax_set_threads(int count) { set_thread_count(count); }

void specjax_quantize(const void* source, Format format, int64_t outputs, int64_t inputs,
                      int8_t* codes, float* row_scales, int8_t* group_scales, int8_t* zeros) {
  active->quantize({source, format, outputs, inputs, codes, row_scales, group_scales, zeros});
}

void specjax_pack(const void* source, Format format, int64_t outputs, int64_t inputs,
                  void* panels) {
  active->pack(source, {format, panels, nullptr, outputs, inputs});
}
}
#pragma GCC visibility pop

}  // namespace specjax
