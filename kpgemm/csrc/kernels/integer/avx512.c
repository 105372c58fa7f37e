/* 6 rows x 4 vectors = 24 accumulators, which leaves four registers for weights, one for x and one
 * for the products on their way to a sum. The tile of pairs also holds two constants. */
#define KP_SUFFIX avx512
#define KP_ROWS 6
#define KP_PAIRED_ROWS 6
#define KP_VECTORS 4
#include "kernels/vec/avx512.h"

#include "kernels/integer/x86.h"

#include "kernels/integer/kernels.inc"

#include "kernels/integer/broadcast.inc"

#include "kernels/integer/pairs.inc"
