/* 32 registers. 8 rows x 3 vectors = 24 accumulators, which leaves three registers for the tile's
 * row and one for the broadcast. Head sizes are mostly multiples of 8. */
#define KP_TILE_ROWS 8
#define KP_TILE_VECTORS 3
#include "kernels/vec/avx512.h"

#include "kernels/attention/attention.inc"

#define KP_HAS_BFLOAT_DOT 1
#include "kernels/attention/narrow.inc"

KP_NARROW_KERNELS(kp_attention_bf16_avx512, BFLOATS);
