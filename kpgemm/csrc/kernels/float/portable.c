/* Sized for SSE2's 16 registers. 2 rows x 4 vectors = 8 accumulators, which leaves four registers
 * for weights, one for the broadcast and some for products, as there is no FMA. */
#define KP_MAX_ROWS 2
#define KP_MAX_SPREAD_ROWS 2
#define KP_MAX_WIDE_ROWS 2
#include "kernels/vec/portable.h"

#include "kernels/float/kernels.inc"
