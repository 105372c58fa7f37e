/* 32 registers. 5 rows x 4 vectors = 20 accumulators, which leaves four registers for weights and
 * one for each row of x. A 4-wide panel is one vector, so it needs no kernel of its own. */
#define KP_MAX_ROWS 5
#define KP_MAX_SPREAD_ROWS 5
#define KP_MAX_WIDE_ROWS 5
#define KP_BF16_DOT_FEATURE KP_NEON_BF16
#include "kernels/vec/neon.h"

#include "kernels/float/kernels.inc"
