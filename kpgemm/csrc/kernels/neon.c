/* 32 registers. 5 rows x 4 vectors = 20 accumulators, which leaves four registers for weights and
 * one for each row of x. A 4-wide panel is one vector, so it needs no kernel of its own. */
#define KP_ISA neon
#define KP_MAX_ROWS 5
#define KP_MAX_SPREAD_ROWS 5
#define KP_MAX_WIDE_ROWS 5
#define KP_HAS_BF16_DOT 1
#include "kernels/vec_neon.h"

#include "kernels/kernels.inc"
