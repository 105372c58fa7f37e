/* 32 registers. 6 rows x 4 vectors = 24 accumulators, which leaves four registers for weights, one
 * for x and one for the shuffle that spreads it. Tall tiles take 12 x 2, twins 8 x 3 too, and
 * Winograd 8 x 2. */
#define KP_MAX_ROWS 6
#define KP_MAX_TALL_ROWS 12
#define KP_MAX_SPREAD_ROWS 6
#define KP_MAX_WIDE_ROWS 6
#define KP_TWIN_ROWS 12
#define KP_WINOGRAD_ROWS 8
#define KP_BF16_DOT_FEATURE KP_AVX512_BF16
#include "kernels/vec/avx512.h"

#include "kernels/float/kernels.inc"
