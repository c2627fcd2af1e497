#ifdef __x86_64__
#define SPECJAX_TABLE kAvx512Vnni
#define SPECJAX_VECTOR_BITS 512
#define SPECJAX_VNNI
#define SPECJAX_TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"
#include "instruction_set.h"
#endif
