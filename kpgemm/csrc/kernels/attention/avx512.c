/* 32 registers. 8 rows x 3 vectors = 24 accumulators, which leaves three registers for the tile's
 * row and one for the broadcast. Head sizes are mostly multiples of 8. */
#define KP_TILE_ROWS 8
#define KP_TILE_VECTORS 3
#include "kernels/vec/avx512.h"

#include "kernels/attention/attention.inc"
