#ifdef __x86_64__
#define SPECJAX_TABLE kAvx2
#define SPECJAX_VECTOR_BITS 256
#define SPECJAX_TARGET "avx2,fma,f16c"
#include "instruction_set.h"
#endif
