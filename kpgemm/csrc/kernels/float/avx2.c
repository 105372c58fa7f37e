/* 16 registers. 6 rows x 2 vectors = 12 accumulators, which leaves two registers for weights and
 * one for the broadcast. Spreading x takes one more, and Winograd eight in all. */
#define KP_MAX_ROWS 6
#define KP_MAX_SPREAD_ROWS 5
#define KP_MAX_WIDE_ROWS 2
#define KP_TWIN_ROWS 6
#define KP_WINOGRAD_ROWS 4
#include "kernels/vec/avx2.h"

#include "kernels/float/kernels.inc"
