/* 6 rows x 4 vectors = 24 accumulators, which leaves four registers for weights and one for x. */
#define KP_SUFFIX avx512_vnni
#define KP_ROWS 6
#define KP_VECTORS 4
#define KP_HAS_BYTE_DOT 1
#include "kernels/vec/avx512.h"

#include "kernels/integer/x86.h"

#include "kernels/integer/kernels.inc"

#include "kernels/integer/broadcast.inc"
