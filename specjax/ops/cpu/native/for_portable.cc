#define SPECJAX_TABLE kPortable
#define SPECJAX_VECTOR_BITS 128
#include "instruction_set.h"
