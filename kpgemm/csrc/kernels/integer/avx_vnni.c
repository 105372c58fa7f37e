/* 6 rows x 2 vectors = 12 accumulators, which leaves two registers for weights and one for x. */
#define KP_SUFFIX avx_vnni
#define KP_ROWS 6
#define KP_VECTORS 2
#define KP_HAS_BYTE_DOT 1
#include "kernels/vec/avx2.h"

#include "kernels/integer/x86.h"

#include "kernels/integer/kernels.inc"

#include "kernels/integer/broadcast.inc"
