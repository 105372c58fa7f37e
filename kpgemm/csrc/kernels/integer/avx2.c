/* 6 rows x 2 vectors = 12 accumulators, which leaves two registers for weights, one for x and one
 * for the products on their way to a sum. The tile of pairs also holds two constants. */
#define KP_SUFFIX avx2
#define KP_ROWS 6
#define KP_PAIRED_ROWS 5
#define KP_VECTORS 2
#include "kernels/vec/avx2.h"

#include "kernels/integer/x86.h"

#include "kernels/integer/kernels.inc"

#include "kernels/integer/broadcast.inc"

#include "kernels/integer/pairs.inc"
